"""A scan's External contour: from a given structure set, or from the one that was exported with the scan."""

import contextlib
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cbct2ct.checks.images import OTHER_DAYS_EXTERNAL, UNCHECKED_EXTERNAL
from cbct2ct.core.findings import Check
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.errors import InputError
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.dicom.structures import StructureSet, read_structure_set
from cbct2ct.io.files import File, image_suffix, list_files
from cbct2ct.io.images import Scan
from cbct2ct.io.rt_files import distinct, files_of, readable

# Best first: "skin" is often a rind of a few mm, and so counts only when there is no other.
_USUAL_NAMES = (
    re.compile("(external|body|patient|outer|bodyoutline|patientoutline)(contour)?|outline|koerper|körper|corps"),
    re.compile("skin"),
)
# An export with a folder a series gives the structure set a small one. Larger folders hold scans or other patients.
_MOST_FILES_BESIDE = 20
_REMEDY = "Name the RTSTRUCT file in a manifest's mask column, or choose another method with --mask."


class External(NamedTuple):
    """A body contour, and the structure set that it is in."""

    structure: Structure
    file: File
    doubt: Check | None  # Why it may not fit the scan.


def is_structure_set(path: Path) -> bool:
    """Whether `path` is an RTSTRUCT file."""
    if image_suffix(path.name) or not path.is_file():
        return False
    return bool(files_of("RTSTRUCT", [File.at(path)]))


def external_in(file: File, scan: Scan | None) -> External:
    """The External in the RTSTRUCT `file`, which must be in the frame of a DICOM `scan`."""
    found, series = read_structure_set(file), _series(scan)
    if series and (what := series.person.conflict(found.person)):
        raise InputError(f"The structure set {file} and the scan have different {what}. Give this scan's own.")
    structures = [one for one in found.structures if not series or _in_frame(one, found, series)]
    if found.structures and not structures:
        raise InputError(
            f"The structure set {file} is not in the scan's frame of reference. Give one that was drawn on this scan."
        )
    return _only_external([(found, structures)], series)


def external_beside(scan: Scan | None) -> External:
    """The External in the scan's frame, from the scan's folder or zip, or else from a small folder next to it."""
    series = _series(scan)
    if series is None:
        raise InputError(f"The mask method external needs a DICOM scan, exported with its structure set. {_REMEDY}")
    own = {*series.files}
    files = [file for file in list_files(series.path)[0] if file not in own]
    sets = _in_frame_of(series, files)
    if not any(externals(structures) for _, structures in sets):
        sets += _in_frame_of(series, _files_beside(series.path))
    if not sets:
        raise InputError(f"No structure set in or beside {series.path} is in the scan's frame of reference. {_REMEDY}")
    return _only_external(sets, series)


def _only_external(sets: list[tuple[StructureSet, list[Structure]]], series: Series | None) -> External:
    candidates = [(found, one) for found in distinct(dict(sets)) for one in externals(dict(sets)[found])]
    if not candidates:
        raise InputError(
            f"The structure set {sets[0][0].file} has no contours of type EXTERNAL, or named External or Body. "
            "Add them in the planning system, or choose another method with --mask."
        )
    candidates = [pair for pair in candidates if series and pair[0].drawn_on(series)] or candidates
    if len(candidates) > 1:
        # By number: people type names into structure names too.
        listed = "; ".join(f"number {one.number} in {found.file}" for found, one in candidates)
        one_file = len({found.file for found, _ in candidates}) == 1
        remedy = "Give just one of them the type EXTERNAL, and export again." if one_file else _REMEDY
        raise InputError(f"{len(candidates)} structures could be the External: {listed}. {remedy}")
    ((found, structure),) = candidates
    doubt = None
    if series is None:
        doubt = UNCHECKED_EXTERNAL()
    elif found.images_by_series and not found.drawn_on(series):
        doubt = OTHER_DAYS_EXTERNAL()
    return External(structure, found.file, doubt)


def externals(structures: list[Structure]) -> list[Structure]:
    """The structures that outline the body: by their type, or else by their name."""
    if typed := [one for one in structures if one.interpreted_type == "EXTERNAL"]:
        return typed
    for names in _USUAL_NAMES:
        if named := [one for one in structures if names.fullmatch(re.sub(r"[\W_]", "", one.name.lower()))]:
            return named
    return []


def _series(scan: Scan | None) -> Series | None:
    if scan is None or scan.series or scan.image is not None or (image_suffix(scan.path.name) and scan.path.is_file()):
        return scan.series if scan else None
    volumes = read_contents(scan.path).volumes()
    return volumes[0] if len(volumes) == 1 else None


def _in_frame(structure: Structure, found: StructureSet, series: Series) -> bool:
    if structure.frame_uid and series.frame_uid:
        return structure.frame_uid == series.frame_uid
    return found.drawn_on(series)  # An anonymiser removed or scrambled the frame.


def _in_frame_of(series: Series, files: list[File]) -> list[tuple[StructureSet, list[Structure]]]:
    sets = readable(read_structure_set, files_of("RTSTRUCT", files, person=series.person))[0]
    pairs = [(found, [one for one in found.structures if _in_frame(one, found, series)]) for found in sets]
    return [(found, structures) for found, structures in pairs if structures]


def _files_beside(path: Path) -> list[File]:
    parent = path.absolute().parent
    paths = []
    for neighbour in sorted(parent.iterdir()):
        with contextlib.suppress(OSError):  # Another user's folder.
            inside = list(islice(neighbour.iterdir(), _MOST_FILES_BESIDE + 1)) if neighbour.is_dir() else [neighbour]
            if neighbour != path.absolute() and len(inside) <= _MOST_FILES_BESIDE:
                paths += [one for one in sorted(inside) if one.is_file()]
    return [File.at(one) for one in paths]
