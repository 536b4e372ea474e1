"""The one job that uses the network."""

import logging
from pathlib import Path

from cbct2ct.io import totalsegmentator

logger = logging.getLogger(__name__)


def fetch_weights(task: str = totalsegmentator.DEFAULT_TASK) -> Path:
    """Download TotalSegmentator's weights for `task` unless they are installed, and return their folder."""
    logger.info("Fetching TotalSegmentator's weights, unless they are in %s.", totalsegmentator.weights_folder())
    return totalsegmentator.fetch_weights(task.lower())
