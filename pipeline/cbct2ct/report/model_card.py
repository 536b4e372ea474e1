"""The model card of an exported bundle."""

from collections.abc import Mapping
from typing import Any

from cbct2ct.report.pages import render


def model_card(*, name: str, metadata: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """Markdown, from the bundle's metadata and training config."""
    return render(
        "model_card.md",
        name=name,
        meta=metadata,
        facts=metadata["cbct2ct"],
        scores=metadata["eval_metrics"],
        config=config,
    )
