"""Dose: gamma, dose-volume histograms, carried contours, and an estimate of the day's dose."""
