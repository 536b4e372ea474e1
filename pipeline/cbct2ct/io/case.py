"""One CBCT, with what belongs to it."""

from dataclasses import dataclass
from pathlib import Path

from cbct2ct.io.dicom.registration import Matrix
from cbct2ct.io.files import File
from cbct2ct.io.scan import Scan

UNKNOWN_SCANNER = "unknown"


@dataclass(frozen=True)
class Case:
    name: str  # Safe as a folder's name, and unique whatever the letter case.
    cbct: Scan
    ct: Scan | None = None
    patient: str = ""  # The same for cases that must stay in one split.
    split: str | None = None
    scanner: str = UNKNOWN_SCANNER
    mask: Scan | None = None
    mask_by_name: bool = False  # The mask was found beside the scan, not given in a manifest.
    aligned: bool = False  # The CT is already registered to the CBCT.
    simulated: bool = False
    cbct_to_ct: Matrix | None = None  # From CBCT points to CT points, in LPS mm.
    registrations: tuple[Matrix, ...] = ()  # The same, by each DICOM registration that could be the treatment's.
    rt_found: tuple[tuple[str, File], ...] = ()  # The patient's structure sets, plans and doses, by modality.
    rt_given: tuple[tuple[str, Path], ...] = ()  # Those that the user named.
    transform: Path | None = None  # The user's own registration, which is checked but not changed.
    accept: bool = False  # The user has seen the pair, and keeps it whatever its fit.
    mismatch: str | None = None  # Why the CT may be someone else's. It is also the problem.
    problem: str | None = None  # Why this case cannot be done; the others can.
