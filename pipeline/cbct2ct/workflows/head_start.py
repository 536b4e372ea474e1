"""What a command does before and while MONAI is imported, which takes seconds and only one core."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cbct2ct.errors import InputError
from cbct2ct.io import bundle as bundles
from cbct2ct.io.cases import Case, cases_kept
from cbct2ct.io.images import size_error
from cbct2ct.io.ranks import rank_and_world_size

# Overrides that may change which cases there are, so that only the running config can tell.
_CASE_SETTINGS = ("dataset", "source", "ct", "find_ct", "dose", "pair", "prepar")
# A thread in numpy waits this long for the importing one after every call. Python's own 5 ms would starve it.
_SWITCH_SECONDS = 2e-4


@contextmanager
def before_converting(
    source: Path | str,
    *,
    out: Path | str,
    overrides: Mapping[str, Any],
    bundle: Sequence[str] = (bundles.DEFAULT_BUNDLE,),
    ct: Path | str | None = None,
    dose: bool = False,
    series: Sequence[str] = (),
    **_: Any,
) -> Iterator[None]:
    """Refuses bad input at once, and starts on the first planning CT. It takes the arguments of `convert`."""
    root = bundles.find_bundle(bundle[0])
    bundles.weights_file(root)
    config = bundles.read_config(root, "inference")
    if config.get("ct") or _changes_cases(overrides):
        yield
        return
    need_ct = dose or config.get("find_ct") is True
    with cases_kept(Path(source), need_ct=need_ct, ct=Path(ct) if ct else None, series=series) as cases:
        uses_ct = need_ct or bool(ct)
        _refuse_oversized(cases, Path(out), uses_ct=uses_ct)
        rank = rank_and_world_size()[0]
        for case in cases[rank : rank + 1]:
            if uses_ct and case.ct and not case.problem:
                from cbct2ct.planning import start_planning_ct  # Loads scipy.

                sys.setswitchinterval(_SWITCH_SECONDS)
                with suppress(InputError):  # The case fails when its turn comes.
                    start_planning_ct(case.ct)
        yield


@contextmanager
def before_preparing(
    source: Path,
    *,
    out: Path,
    bundle: str,
    series: Sequence[str],
    overlays: Sequence[str],
    overrides: Mapping[str, Any],
) -> Iterator[None]:
    """Refuses bad pairs at once. The block is to import and call `prepare`."""
    config = bundles.read_config(bundles.find_bundle(bundle), "train")
    if config["network_def"].get("guided") or any(Path(one).is_file() for one in overlays) or _changes_cases(overrides):
        yield
        return
    with cases_kept(source, need_ct=True, series=series) as cases:
        _refuse_oversized(cases, out, uses_ct=True)
        yield


def _changes_cases(overrides: Mapping[str, Any]) -> bool:
    return any(name.startswith(_CASE_SETTINGS) for name in overrides)


def _refuse_oversized(cases: Sequence[Case], out: Path, *, uses_ct: bool) -> None:
    """If they all are. One among others fails alone, in its turn; so does one whose earlier result has to go."""
    errors = []
    for case in cases:
        error = size_error(case.cbct) or (size_error(case.ct) if uses_ct and case.ct else None)
        if not error or (out / case.name).exists():
            return
        errors.append(error)
    raise type(errors[0])(f"{cases[0].name}: {errors[0]}")
