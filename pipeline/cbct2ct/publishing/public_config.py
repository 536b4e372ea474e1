"""A run's configs as they may be published: without its places, and with no text that could name a patient."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from monai.networks.layers import Act, Conv, Dropout, Norm, Pool
from monai.utils import enums

from cbct2ct.errors import InputError
from cbct2ct.store import bundles
from cbct2ct.store.runs import with_references

# They describe one site, one job or one patient, and so take the stock bundle's values.
_PRIVATE_IDS = (*bundles.LOCAL_IDS, "scanners", "initial_run", "other_runs", "site", "insist", "isocentre")
_PRIVATE_IDS += ("ct", "rtstruct", "rtplan", "rtdose", "reg", "goals")  # type: ignore[assignment]
_PLAIN_WORD = re.compile(r"([a-z_]+\d{0,2}[a-z_]*(\.[a-z]{2,4})?)?|[LRPAIS]{3}|@[\w:#]+")
_QUOTED = re.compile(r"""(['"])(.*?)\1""")
_COMMENT_KEY = "_desc_"


def public_config(config: Mapping[str, Any], stock: Mapping[str, Any], *, file: str) -> dict[str, Any]:
    """`config`, which the run keeps in `file`, with the `stock` config's places, and without unused settings.

    Text that is not plainly harmless is refused.
    """
    known = {name: value for name, value in config.items() if name in stock or name == "imports"}
    public = with_references(known | {name: stock[name] for name in _PRIVATE_IDS if name in stock}, config)
    public = _without_comments(public)
    stock_files = (path for root in bundles.stock_bundles().values() for path in bundles.config_files(root).values())
    stock_texts, vocabulary = set(_texts([*map(bundles.read_config_file, stock_files)])), _monai_words()
    for name, value in public.items():
        for text in (text for text in _texts(value) if text not in stock_texts):
            words = [word for _, word in _QUOTED.findall(text)] if text.startswith("$") else [text]
            if re.search("@(output_dir|bundle_root)", text):  # A place inside those folders.
                words = [part for word in words for part in word.split("/")]
            if not all(_PLAIN_WORD.fullmatch(word) or word.lower() in vocabulary for word in words):
                raise InputError(
                    f"The run's setting {name} holds the text {text!r}, which could be a path or name a patient. "
                    f"Take it out of the run's configs/{file}, and export again."
                )
    return public


def _monai_words() -> set[str]:
    """The names of MONAI's layers and modes, such as PRELU and INSTANCE."""
    kinds = [kind for kind in vars(enums).values() if isinstance(kind, type) and issubclass(kind, Enum)]
    names = [name for factory in (Act, Conv, Dropout, Norm, Pool) for name in factory.names]
    return {str(word).lower() for word in (*names, *(member.value for kind in kinds for member in kind))}


def _texts(content: Any) -> Iterator[str]:
    """Every text value in a config, but for the names of classes."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict):
        for key, value in content.items():
            yield from () if key == "_target_" and re.fullmatch(r"[\w.]+", str(value)) else _texts(value)
    elif isinstance(content, list):
        yield from (text for value in content for text in _texts(value))


def _without_comments(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _without_comments(value) for key, value in content.items() if key != _COMMENT_KEY}
    return list(map(_without_comments, content)) if isinstance(content, list) else content
