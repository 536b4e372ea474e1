"""Figures and HTML pages from typed results."""
