"""Case names, which become folder names."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable

from cbct2ct.errors import InputError

_MAX_BYTES = 100
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


def short_digest(*parts: str, length: int = 8) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:length]


def safe_name(text: str) -> str:
    """`text` as the name of one folder, not hidden, on Linux, macOS and Windows."""
    name = _FORBIDDEN.sub("_", unicodedata.normalize("NFC", text)).strip(". ") or "case"
    if _WINDOWS_DEVICE.match(name):
        name = f"_{name}"
    if len(name.encode()) > _MAX_BYTES:
        name = f"{name.encode()[: _MAX_BYTES - 9].decode(errors='ignore')}-{short_digest(text)}"
    return name


def require_unique(names_and_sources: Iterable[tuple[str, object]]) -> None:
    """Letter case is ignored, as Windows and macOS ignore it."""
    sources: dict[str, object] = {}
    for name, source in names_and_sources:
        if name.casefold() in sources:
            raise InputError(
                f"Two cases would both be named {name}: {sources[name.casefold()]} and {source}. "
                "Rename one, or give each its own name in a manifest."
            )
        sources[name.casefold()] = source
