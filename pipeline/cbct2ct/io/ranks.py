"""The processes that `torchrun` started."""

import os


def rank_and_world_size() -> tuple[int, int]:
    """This process's place among them, and their number."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
