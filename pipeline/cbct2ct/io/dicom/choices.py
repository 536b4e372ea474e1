"""The --series option."""

from collections.abc import Sequence
from dataclasses import replace

from cbct2ct.errors import InputError
from cbct2ct.io.dicom.series import Kind, Series, series_table

_KINDS = {"cbct": Kind.CBCT, "ct": Kind.CT}
_RESAMPLE = "resample"


class AmbiguityError(InputError):
    """Several series could be meant."""

    def __init__(self, question: str, series: Sequence[Series] = (), remedy: str = "") -> None:
        super().__init__(f"{question}:\n{series_table(series)}\n{remedy}" if series else question)


class Choices:
    """`ID` picks a series; `cbct=ID` and `ct=ID` also say what it is; `resample=ID` lets its gaps be interpolated."""

    def __init__(self, values: Sequence[str]) -> None:
        self._requests: dict[str, set[str]] = {}
        self._unmatched: set[str] = set()
        self.named: set[str] = set()
        self.only_cbcts: set[str] = set()  # If there are any, other CBCTs are left out unless named.
        for value in values:
            request, _, key = (part.strip().lower() for part in value.rpartition("="))
            if request not in ("", _RESAMPLE, *_KINDS) or not key:
                raise InputError(f"--series {value} is not understood. Give ID, cbct=ID, ct=ID or resample=ID.")
            self._requests.setdefault(key, set()).add(request)
            self._unmatched.add(key)

    def apply(self, series: Series) -> Series:
        keys = {series.id, series.uid.lower()} & self._requests.keys() if series.is_volume else set()
        if not keys:
            return series
        self._unmatched -= keys
        requests = set().union(*(self._requests[key] for key in keys))
        kinds = [kind for request, kind in _KINDS.items() if request in requests]
        if len(kinds) > 1:
            raise InputError(f"--series names {series.id} as both the CBCT and the CT. Keep one.")
        kind = series.kind
        if requests - {_RESAMPLE}:
            self.named.add(series.id)
            kind = kinds[0] if kinds else Kind.CT if series.kind == Kind.CT else Kind.CBCT
            if kind == Kind.CBCT and (series.kind == Kind.CBCT or not kinds):
                self.only_cbcts.add(series.id)
        return replace(series, kind=kind, resample=_RESAMPLE in requests)

    def require_matched(self, volumes: Sequence[Series]) -> None:
        if self._unmatched:
            question = f"--series {', '.join(sorted(self._unmatched))} matches no CT or CBCT series"
            if not volumes:
                raise InputError(f"{question}: the input has none in DICOM. Leave the option out.")
            raise AmbiguityError(question, volumes, "Give an ID from the first column.")
