"""The MONAI datalist of a prepared cohort, and its split by patient."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbct2ct.errors import InputError
from cbct2ct.io.atomic import write_json
from cbct2ct.io.cases import Case
from cbct2ct.io.records import check_format_version, digest, read_json

FORMAT_VERSION = 1
DATALIST = "datalist.json"
SECTIONS = {"train": "training", "val": "validation", "test": "testing"}
# What the network sees. Uncompressed, so that single slices can be read.
TRAINING_FILES = {"image": "cbct.nii", "label": "ct.nii", "body": "body.nii", "valid": "valid.nii"}
# What `evaluate` needs: HU on the CBCT's own grid.
REFERENCE_FILES = {key: f"{key}.nii.gz" for key in ("reference_cbct", "reference_ct", "reference_mask")}
_FILES = TRAINING_FILES | REFERENCE_FILES


def split_by_patient(cases: Sequence[Case], seed: int) -> dict[str, str]:
    """Each case's split: its patient's given one, or else 6:2:2 among the patients of a scanner."""
    splits = {case.patient: case.split for case in cases if case.split}
    # A patient seen on two scanners is dealt once.
    scanners = {case.patient: case.scanner for case in sorted(cases, key=lambda case: case.scanner)}
    undecided = defaultdict(list)
    for patient, scanner in scanners.items():
        if patient not in splits:
            undecided[scanner].append(patient)
    for patients in undecided.values():
        held_out = round(0.4 * len(patients))
        for place, patient in enumerate(sorted(patients, key=lambda patient: digest([seed, patient]))):
            splits[patient] = "test" if place < held_out // 2 else "val" if place < held_out else "train"
    return {case.name: splits[case.patient] for case in cases}


def write_datalist(
    folder: Path,
    cases: Sequence[Case],
    splits: Mapping[str, str],
    records: Mapping[str, Mapping[str, Any]],
    settings: Mapping[str, Any],
) -> None:
    sections: dict[str, list] = {section: [] for section in SECTIONS.values()}
    for case in cases:
        about = {"case": case.name, "patient": case.patient, "scanner": case.scanner, "simulated": case.simulated}
        contents = {key: records[case.name][key] for key in ("fingerprint", "sha256", "slices", "traits")}
        files = {key: f"{case.name}/{name}" for key, name in _FILES.items()}
        sections[SECTIONS[splits[case.name]]].append(about | files | contents)
    write_json(folder / DATALIST, {"format_version": FORMAT_VERSION, "settings": dict(settings)} | sections)


def read_datalist(folder: Path) -> dict[str, Any]:
    """The datalist of a prepared folder, with absolute paths."""
    path = folder / DATALIST
    if not path.is_file():
        raise InputError(
            f"{folder} holds no prepared data. Make it with `cbct2ct prepare PAIRS --bundle NAME --out DIR`."
        )
    datalist = read_json(path)
    check_format_version(datalist, FORMAT_VERSION, path)
    for section in SECTIONS.values():
        for entry in datalist.setdefault(section, []):
            entry.update({key: folder.resolve() / entry[key] for key in _FILES if key in entry})
    return datalist


def scan_hashes(entry: Mapping[str, Any]) -> set[str]:
    """What identifies a case's scans under any name, setting or release. Fractions of one patient share the CT."""
    return {entry["sha256"][role] for role in ("cbct", "ct")}
