"""Patients, structures and beams, as every layer knows them. Coordinates are LPS millimetres."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

# From a patient's left, back and head to the couch's X, Y and Z of IEC 61217: right, towards the gantry, and up.
PATIENT_TO_COUCH = {
    "HFS": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "FFS": ((-1, 0, 0), (0, 0, -1), (0, -1, 0)),
    "HFP": ((-1, 0, 0), (0, 0, 1), (0, 1, 0)),
    "FFP": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
}
_TARGET_TYPES = ("PTV", "CTV", "GTV", "ITV", "TREATED_VOLUME", "IRRAD_VOLUME")
# At the start only: "Rectum-PTV" is an organ.
_TARGET_NAME = re.compile(r"[\W\d_]*(z|x|opt|eval|hr|ir)?[\W_]*(?P<internal>i)?(?P<kind>[pcgi]tv)", re.IGNORECASE)


# Planning systems round coordinates to 0.01 mm or 0.1 mm.
PLANE_TOLERANCE_MM = 0.15


def area_vectors(contours_mm: Sequence[np.ndarray]) -> np.ndarray:
    """Each closed contour's normal, as long as twice its area."""
    sides = [contour - contour[0] for contour in contours_mm]
    return np.reshape([np.cross(each, np.roll(each, -1, axis=0)).sum(axis=0) for each in sides], (-1, 3))


def is_target(name: str, interpreted_type: str = "") -> bool:
    """Whether a structure is a target, by its type or its name."""
    return interpreted_type in _TARGET_TYPES or bool(_TARGET_NAME.match(name))


@dataclass(frozen=True, eq=False)
class Structure:
    """A named region of a structure set, as closed contours."""

    name: str
    number: int
    interpreted_type: str  # Such as EXTERNAL, PTV or ORGAN; empty if the file gives none.
    colour_rgb: tuple[int, ...] | None
    frame_uid: str | None
    # Each is (points, 3). A contour inside another is a hole, as `masks.contours.rasterise` draws it.
    contours_mm: tuple[np.ndarray, ...] = field(repr=False)
    physical_properties: Mapping[str, float] = field(default_factory=dict)
    slab_mm: float | None = None  # How thick each contour is, if the file says so.

    @property
    def is_target(self) -> bool:
        """Whether this is a target, by its type or its name."""
        return is_target(self.name, self.interpreted_type)

    @property
    def target_kind(self) -> str:
        """GTV, CTV, ITV or PTV; empty for an organ. The name counts first, as some systems type every target alike."""
        if named := _TARGET_NAME.match(self.name):
            return "ITV" if named["internal"] else named["kind"].upper()
        return self.interpreted_type if self.interpreted_type.endswith("TV") else "PTV" * self.is_target

    @property
    def relative_electron_density(self) -> float | None:
        """The density that the planning system uses in place of the CT's; failing that, its mass density."""
        return self.physical_properties.get("REL_ELEC_DENSITY", self.physical_properties.get("REL_MASS_DENSITY"))


@dataclass(frozen=True, eq=False)
class Collimator:
    """A jaw pair or a leaf bank that moves along `axis`, X or Y, as projected to the isocentre."""

    axis: str
    boundaries_mm: np.ndarray | None  # Of the leaves; None for jaws.
    positions_mm: np.ndarray  # (control points, 2 sides, pairs)


@dataclass(frozen=True, eq=False)
class Wedge:
    """A wedge whose thin end points to the collimator's Y axis, turned by `orientation_deg` (IEC 61217)."""

    kind: str  # STANDARD, MOTORIZED or DYNAMIC.
    angle_deg: float
    orientation_deg: float
    factor: float | None  # What passes on the beam's axis, if the plan says so.
    inserted: np.ndarray  # For each control point.


@dataclass(frozen=True, eq=False)
class Beam:
    """A photon beam. The arrays have a value for each control point, and angles run on past 360 without a jump."""

    number: int
    energy_mv: float
    unflattened: bool
    source_axis_mm: float
    position: str
    isocentre_mm: tuple[float, ...]
    monitor_units: np.ndarray  # Cumulative, over all fractions.
    gantry_deg: np.ndarray
    collimator_deg: np.ndarray
    couch_deg: np.ndarray
    collimators: tuple[Collimator, ...]
    boluses: frozenset[int] = frozenset()  # Structure numbers.
    wedge: Wedge | None = None


@dataclass(frozen=True, repr=False)
class Person:
    """Whom a DICOM object names. It has no `repr`, so that no log or traceback shows it."""

    id: str = ""
    name: str = ""  # Its words in lower case, the family name first.
    birth_date: str = ""
    sex: str = ""  # M, F, or empty for any other.

    @classmethod
    def of(cls, patient_id: str, name: str, birth_date: str, sex: str = "") -> Person:
        """The person with these attributes, however a system writes the name or the date."""
        words, letter = re.sub(r"[\W_]+", " ", name).strip().casefold(), sex[:1].upper()
        return cls(patient_id, words, re.sub(r"\D", "", birth_date), letter if letter in ("M", "F") else "")

    @property
    def key(self) -> str:
        """What one patient's objects share; empty if they name nobody."""
        return self.id or (self.name and f"name {self.name}")

    def conflict(self, other: Person) -> str | None:
        """What shows that the two are different patients, if anything does. This is the one rule for that."""
        by_id = self.id and other.id
        compared = {"patient IDs": (self.id, other.id)} if by_id else {"patient names": (self.name, other.name)}
        compared["birth dates"] = self.birth_date, other.birth_date
        return next((what for what, (ours, theirs) in compared.items() if ours and theirs and ours != theirs), None)

    def doubt(self, other: Person) -> str | None:
        """What differs though there is no `conflict`. A name may lack words, or have initials in their place."""
        fewer, more = sorted((self.name.split(), other.name.split()), key=len)
        if not all(any(word == each or each[0] == word or word[0] == each for each in more) for word in fewer):
            return "patient names"
        return "sexes" if self.sex and other.sex and self.sex != other.sex else None


def without_identities(text: str, people: Iterable[Person]) -> str:
    """`text` with stars for these people's IDs and names, which exports put into paths and planners into labels."""
    for one in people:
        names = [re.escape(word) for word in one.name.split()]
        patterns = [rf"(?<![^\W_]){re.escape(one.id)}(?![^\W_])"] * (len(one.id) > 2)
        if long := "|".join(word for word in names if len(word) > 2):  # Also run together, or with initials.
            part = f"(?:{'|'.join(names)}|[{re.escape(''.join(word[0] for word in one.name.split()))}])"
            patterns.append(rf"(?<![^\W\d_]){part}{{0,2}}(?:{long}){part}{{0,2}}(?![^\W\d_])")
        patterns += [rf"(?<!\d)0*{number}(?!\d)" for number in re.findall(r"[1-9]\d{3,}", one.id)]
        text = re.sub("|".join(patterns), "***", text, flags=re.IGNORECASE) if patterns else text
    return text


def with_paths_masked(message: str, people: Sequence[Person]) -> str:
    """The message `without_identities`, from each line's first path on. A phantom's name can be any word of ours."""
    return re.sub(r"\S*[/\\].*", lambda paths: without_identities(paths[0], people), message)


def without_folders(message: str) -> str:
    """The message without the folders of its absolute paths, since exports name those after patients."""
    return re.sub(r"(?<!\S)(?:[A-Za-z]:)?[/\\][^;\n]*[/\\]", ".../", message)


@dataclass(frozen=True)
class Source:
    """An input as a result names it: a series or an object by its UID, or an image file by its `label` alone."""

    uid: str = ""
    label: str = ""
    date: str = ""
    sop_class: str = ""  # Of an object.

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.label, self.date, self.uid)))


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """One beam of one session, as a treatment record has it. What the record leaves out is None."""

    record_uid: str = ""
    plan_uid: str
    date: datetime.date | None
    time: str = ""  # HHMMSS, or less of it.
    group: int | None = None
    fraction: int | None = None
    beam: int | None = None
    monitor_units: float | None = None


@dataclass(frozen=True, eq=False)
class Treatment:
    """A plan's beams and dose, and what says where the patient lay under them on the day."""

    beams: tuple[Beam, ...]
    planned_gy: sitk.Image
    placed_by: str = "fit"
    place: np.ndarray | None = None  # The matrix from CBCT points to the plan's, or the isocentre in the CBCT.
    fractions: int | None = None  # If the plan says so.
    prescriptions_gy: tuple[float, ...] = ()
    may_be_part: bool = False  # Of the course, as a replan or a boost.
