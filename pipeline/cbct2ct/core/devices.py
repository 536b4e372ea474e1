"""The processor that torch computes on."""

import os

import torch

from cbct2ct.errors import InputError


def choose_device(name: str | None = None) -> torch.device:
    """The named device; by default this rank's GPU if there is one, and otherwise the CPU."""
    if name is None:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"The device {name} is not available here. Use `--device cpu`, or one process a GPU."
        ) from error
    return torch.device(name)
