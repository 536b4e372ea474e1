"""Sharing a step's result among the tests that give it the very same input."""

import copy
import hashlib
import pickle
from types import FunctionType, SimpleNamespace

import torch


class _ByContent(pickle.Pickler):
    fast = True  # Equal parts are spelt alike, whether or not they are one object.

    def persistent_id(self, value):
        if isinstance(value, FunctionType):  # By its name alone, as a `MovingCT`'s way to its own mask.
            return f"{value.__module__}.{value.__qualname__}"
        # A tensor's own pickle holds its address.
        return value.numpy(force=True) if isinstance(value, torch.Tensor) else None


def remembering(function):
    """`function`, which runs once for each content of its arguments. Each caller gets a copy of the result."""
    results = {}

    def call(*arguments, **options):
        content = hashlib.sha256()
        _ByContent(SimpleNamespace(write=content.update)).dump((arguments, options))
        if (key := content.digest()) not in results:
            results[key] = function(*arguments, **options)
        return copy.deepcopy(results[key])

    return call
