"""Synthetic CT from radiotherapy cone-beam CT."""

__version__ = "0.2.0"
