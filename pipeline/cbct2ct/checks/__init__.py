"""Checks of a synthetic CT that need no ground truth."""
