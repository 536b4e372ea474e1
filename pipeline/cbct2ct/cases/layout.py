"""What the names of files and folders say: which image is the CBCT, and which CT and mask go with it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cbct2ct.cases.case import safe_name
from cbct2ct.io.files import image_suffix

CBCT, CT, MASK, OTHER, DOUBTFUL = "cbct", "ct", "mask", "other", "doubtful"
_CT_WORDS = {"ct", "pct", "rct", "dct", "planct", "planningct", "simct", "ctsim"}
_PLANNING_WORDS = {"plan", "planning"}
_MASK_WORDS = {"mask", "masks"}
_NEVER_SCANS = {"sct", "label", "labels", "seg", "segmentation", "truth"}
_SELDOM_SCANS = {"dose", "rtdose", "body", "mr", "mri", "pet", "spread"}
_SYNTHRAD_CASE = re.compile(r"[12](?:B|P|HN|TH|AB)([A-Z])\d{3}")


@dataclass(frozen=True)
class Named:
    """A file or DICOM folder, read as `home`/`key`+`role`: `A/cbct.nii.gz`, `p1_ct.mha` or `cbct/p1.nii`."""

    path: Path
    home: Path
    role: str | None
    key: tuple[str, ...]  # The other words of its name.
    leads: bool  # The role is the first word.


def stem(path: Path) -> str:
    """The name without its image suffix."""
    return path.name[: -len(image_suffix(path.name) or "") or None]


def parse(path: Path) -> Named:
    """Read the role and the key from a name."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z]{2})(?=CT|CBCT)", "_", stem(path)).casefold())
    roles = [_role_of(word) for word in words]
    role = next(filter(None, reversed(roles)), None)
    if _NEVER_SCANS.intersection(words) or "ct on cbct" in " ".join(words):
        role = OTHER
    elif MASK in roles:
        role = OTHER if CT in roles else MASK
    elif not role and _SELDOM_SCANS.intersection(words):
        role = DOUBTFUL
    elif not role and _PLANNING_WORDS.intersection(words):
        role = CT
    key = tuple(word for word in words if not _role_of(word) and not (role == CT and word in _PLANNING_WORDS))
    return Named(path, path.parent, role, key, leads=bool(roles and roles[0]))


def _role_of(word: str) -> str | None:
    return CBCT if CBCT in word else CT if word in _CT_WORDS else MASK if word in _MASK_WORDS else None


def _parse_image(path: Path, root: Path) -> Named:
    named, folder = parse(path), parse(path.parent)
    if _role_of(path.parent.name.casefold()) and not folder.key and path.parent != root and named.key:
        return Named(path, folder.home, named.role or folder.role, named.key, leads=False)
    return named


def folder_name(folder: Path, root: Path) -> str:
    """Name a folder by its path below `root`, so that P1/fx1 and P2/fx1 differ. SynthRAD's names stay as they are."""
    folder, root = (Path(os.path.abspath(path)) for path in (folder, root))  # noqa: PTH100 (links keep their names)
    parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ()
    if not parts or _SYNTHRAD_CASE.fullmatch(folder.name) or re.fullmatch(r"Task\d", parts[0]):
        return folder.name
    return "_".join(parts)


def case_name(named: Named, root: Path) -> str:
    """The name of a scan's case: its folder's, if its own is only a role."""
    if named.role and not named.key and stem(named.path).casefold() in (CBCT, CT):
        return safe_name(folder_name(named.home, root))
    return safe_name(stem(named.path) if named.home == root else f"{folder_name(named.home, root)}_{stem(named.path)}")


def synthrad_centre(case: str) -> str | None:
    """The letter of the centre in a SynthRAD case's name."""
    found = _SYNTHRAD_CASE.fullmatch(case)
    return found[1] if found else None


_PATIENT = re.compile(r"(p|pt|pat|patient|sub|subj|subject)[ _-]?\d+", re.IGNORECASE)
_VISIT = re.compile(
    r"(?<![a-z])(fx|fr|frac|fraction|day|week|wk|visit|session|ses|tp|timepoint)[ _-]?\d+"
    r"|(?<=[/_ ])(19|20)\d\d[-_.]?(0[1-9]|1[0-2])[-_.]?[0-3]\d(?!\d)"
    r"|(?<=[/_ ])[0-3]\d[-_.][01]\d[-_.](19|20)\d\d(?!\d)"
    r"|(?<=\d[/_])((cbct|scan|f|t|w)[ _-]?\d\d?|pre|post)(?=/)",
    re.IGNORECASE,
)


def patient_key(path: Path) -> str:
    """What the paths of one patient's scans share: `P1/fx1/cbct.nii` and `P1/fx2/cbct.nii` give the same."""
    parts = [*path.parent.parts, stem(path)]
    if not path.is_absolute() and (own := [n for n, part in enumerate(parts[:-1]) if _PATIENT.fullmatch(part)]):
        parts = parts[: own[-1] + 1]
    words = re.findall(r"[^\W\d_]+|\d+", _VISIT.sub(" ", "/".join(parts)).casefold())
    return " ".join(word for word in words if not _role_of(word))


class Layout:
    """The image files and DICOM folders under `root`, by what their names say."""

    def __init__(self, root: Path, images: Sequence[Path], dicom_folders: Iterable[Path]) -> None:
        self.root = root
        self.images = [_parse_image(path, root) for path in images]
        dicom = [parse(folder) for folder in set(dicom_folders)]
        self._has_dicom = bool(dicom)
        folders = [named for named in dicom if not named.key and named.path != root]
        self._by_key: dict[tuple[Path, str | None, tuple[str, ...]], list[Named]] = defaultdict(list)
        for named in (*self.images, *folders):
            self._by_key[named.home, named.role, named.key].append(named)

    def scans(self, role: str) -> tuple[list[Named], list[Named]]:
        """The images of this role, and the images of no clear role that are left out.

        An image whose name says nothing counts at the top of a flat folder, or alone in a folder of its own.
        """
        named = [image for image in self.images if image.role == role]
        unnamed = [image for image in self.images if image.role is None]
        is_case_folder = (self.root, role, ()) in self._by_key
        crowd = Counter(image.home for image in unnamed)

        def counts(image: Named) -> bool:
            if image.home == self.root:  # Beside p1_cbct, p1 is something else.
                return not is_case_folder and (self.root, role, image.key) not in self._by_key
            return not (named or self._has_dicom) and crowd[image.home] == 1

        found = sorted([*named, *filter(counts, unnamed)], key=lambda image: image.path)
        doubtful = [image for image in self.images if image.role == DOUBTFUL and image.home == self.root]
        return found, doubtful + [image for image in unnamed if not counts(image)]

    def partners(self, cbct: Named, role: str) -> list[Path]:
        """Find a CBCT's CT or mask: `p1_ct` goes with `p1_cbct_fx2`; a bare `ct` with `cbct_fx2`, not `p1_cbct`."""
        shortest = len(cbct.key) if role == MASK else 0 if cbct.leads else 1
        for length in range(len(cbct.key), shortest - 1, -1):
            if found := self._by_key.get((cbct.home, role, cbct.key[:length])):
                plain = [named for named in found if stem(named.path).casefold() == role]
                return sorted(named.path for named in plain or found)
        return []
