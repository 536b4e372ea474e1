"""Alignment of a planning CT to a CBCT."""
