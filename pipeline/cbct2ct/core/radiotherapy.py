"""Patients, structures and beams, as every layer knows them. Coordinates are LPS millimetres."""

import re
from collections.abc import Mapping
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
_TARGET_NAME = re.compile(r"[\W\d_]*(z|x|opt|eval|hr|ir)?[\W_]*i?[pcgi]tv", re.IGNORECASE)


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

    @property
    def is_target(self) -> bool:
        """Whether this is a target, by its type or its name."""
        return is_target(self.name, self.interpreted_type)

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


@dataclass(frozen=True, repr=False)
class Person:
    """Whom a DICOM object names. It has no `repr`, so that no log or traceback shows it."""

    id: str = ""
    name: str = ""  # Its words in lower case, the family name first.
    birth_date: str = ""

    @classmethod
    def of(cls, patient_id: str, name: str, birth_date: str) -> Person:
        """The person with these attributes, however a system writes the name or the date."""
        return cls(patient_id, re.sub(r"[\W_]+", " ", name).strip().casefold(), re.sub(r"\D", "", birth_date))

    def conflict(self, other: Person) -> str | None:
        """What shows that the two are different patients, if anything does. This is the one rule for that."""
        by_id = self.id and other.id
        compared = {"patient IDs": (self.id, other.id)} if by_id else {"patient names": (self.name, other.name)}
        compared["birth dates"] = self.birth_date, other.birth_date
        return next((what for what, (ours, theirs) in compared.items() if ours and theirs and ours != theirs), None)


@dataclass(frozen=True, eq=False)
class Treatment:
    """A plan's beams and dose, and what says where the patient lay under them on the day."""

    beams: tuple[Beam, ...]
    planned_gy: sitk.Image
    placed_by: str = "fit"
    place: np.ndarray | None = None  # The matrix from CBCT points to the plan's, or the isocentre in the CBCT.
