"""Gamma, dose-volume histograms, and the comparison of two doses."""
