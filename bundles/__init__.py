"""The MONAI bundles, installed as package data."""
