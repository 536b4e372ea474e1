"""The body mask by any method: a threshold, TotalSegmentator, an External contour or a file. Imports no torch."""

from cbct2ct.outlines.find import Outline, find_body
from cbct2ct.outlines.methods import is_method, resolve_method

__all__ = ["Outline", "find_body", "is_method", "resolve_method"]
