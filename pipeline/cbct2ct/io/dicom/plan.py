"""RT Plans (DICOM PS3.3 C.8.8.9 to C.8.8.14), as the photon beams that the dose engine can model."""

import datetime
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cbct2ct.core.radiotherapy import PATIENT_TO_COUCH, Beam, Collimator, Person, Source, Wedge
from cbct2ct.io.dicom.objects import date_of, items, person_of, read_object, referenced_uid, source_of, text
from cbct2ct.io.files import File

_ACCESSORIES = {
    "BlockSequence": "a block",
    "CompensatorSequence": "a compensator",
    "ApplicatorSequence": "a cone or applicator",
}
_TILTS = ("GantryPitchAngle", "TableTopPitchAngle", "TableTopRollAngle", "TableTopEccentricAngle")
_DEVICE_AXES = dict.fromkeys(("X", "ASYMX", "MLCX", "MLCX1", "MLCX2"), "X") | dict.fromkeys(("Y", "ASYMY", "MLCY"), "Y")
_TABLE = ("TableTopLongitudinalPosition", "TableTopLateralPosition", "TableTopVerticalPosition")
_JAW_PAIR, _LEAF_PAIRS = "130330", "130331"  # CID 9540.
_NOT_TREATMENT = ("VERIFICATION", "MACHINE_QA", "SERVICE")


class FractionGroup(NamedTuple):
    """Beams that are given together: how often, if the plan says so, and each one's monitor units by its number."""

    fractions: int | None
    monitor_units: Mapping[int, float]


@dataclass(frozen=True, eq=False)
class RTPlan:
    """What a plan is and refers to, and its treatment beams."""

    file: File
    source: Source
    person: Person
    frame_uid: str | None
    structure_set_uid: str
    approval: str
    treats: bool  # It is no plan for QA or service.
    made: datetime.date | None
    approved: datetime.date | None
    predecessor_uids: frozenset[str]
    groups: Mapping[int, FractionGroup]  # By number, with the beams that give dose.
    prescriptions_gy: tuple[float, ...] = ()  # Of its targets.
    beams: tuple[Beam, ...] = ()
    unmodelled: str | None = None  # What it has that the engine lacks. It then has no `beams`.

    @property
    def fractions(self) -> int | None:
        """How many it is given in, if it says so."""
        counts = [group.fractions or 0 for group in self.groups.values()]
        return sum(counts) if counts and min(counts) > 0 else None


class _UnmodelledError(Exception):
    """The plan has something that the engine lacks."""


def read_plan_label(file: File) -> RTPlan:
    """Read all of an RTPLAN but its beams."""
    return read_object(file, "RTPLAN", _label)


def read_plan(file: File, *, position: str = "") -> RTPlan:
    """Read an RTPLAN. One that the engine cannot model says why. `position` serves where it gives none itself."""
    return read_object(file, "RTPLAN", partial(_plan, position=position))


def _label(dataset: Any, file: File) -> RTPlan:
    earlier = [
        one for one in items(dataset, "ReferencedRTPlanSequence") if one.get("RTPlanRelationship") == "PREDECESSOR"
    ]
    made, approval = date_of(text(dataset, "RTPlanDate")), text(dataset, "ApprovalStatus").upper()
    prescribed = [one.get("TargetPrescriptionDose") for one in items(dataset, "DoseReferenceSequence")]
    return RTPlan(
        file=file,
        source=source_of(dataset, text(dataset, "RTPlanLabel"), text(dataset, "RTPlanDate")),
        person=person_of(dataset),
        frame_uid=text(dataset, "FrameOfReferenceUID") or None,
        structure_set_uid=referenced_uid(dataset, "ReferencedStructureSetSequence"),
        approval=approval,
        treats=text(dataset, "PlanIntent") not in _NOT_TREATMENT,
        made=made,
        approved=date_of(text(dataset, "ReviewDate")) or made if approval == "APPROVED" else None,
        predecessor_uids=frozenset(text(one, "ReferencedSOPInstanceUID") for one in earlier),
        groups=_groups(dataset),
        prescriptions_gy=tuple(sorted({float(gy) for gy in prescribed if gy and gy > 0})),
    )


def _groups(dataset: Any) -> dict[int, FractionGroup]:
    """A beam without a meterset is a set-up field, unless it has a dose; its monitor units are then NaN."""
    beams = [*items(dataset, "BeamSequence"), *items(dataset, "IonBeamSequence")]
    treating = {one.get("BeamNumber") for one in beams if text(one, "TreatmentDeliveryType") in ("", "TREATMENT")}
    groups = {}
    for place, group in enumerate(items(dataset, "FractionGroupSequence"), start=1):
        own = [one for one in items(group, "ReferencedBeamSequence") if one.ReferencedBeamNumber in treating]
        has_none = all(one.get("BeamMeterset") is None for one in own)
        units = {int(one.ReferencedBeamNumber): _meterset(one, has_none) for one in own}
        fractions = None if (count := group.get("NumberOfFractionsPlanned")) is None else int(count)
        if fractions != 0:
            number = int(group.get("FractionGroupNumber") or place)
            groups[number] = FractionGroup(fractions, {beam: given for beam, given in units.items() if given})
    return groups


def _meterset(reference: Any, has_none: bool) -> float:
    if (units := reference.get("BeamMeterset")) is not None:
        return float(units)
    return np.nan if has_none or reference.get("BeamDose") else 0.0


def _plan(dataset: Any, file: File, position: str) -> RTPlan:
    plan = _label(dataset, file)
    try:
        return replace(plan, beams=_beams(dataset, plan.groups.values(), position))
    except _UnmodelledError as error:
        return replace(plan, unmodelled=str(error))


def _beams(dataset: Any, groups: Iterable[FractionGroup], usual_position: str) -> tuple[Beam, ...]:
    for keyword, words in ("IonBeamSequence", "proton or ion beams"), ("ApplicationSetupSequence", "brachytherapy"):
        if items(dataset, keyword):
            raise _UnmodelledError(f"it has {words}")
    if text(dataset, "RTPlanGeometry") == "TREATMENT_DEVICE":
        raise _UnmodelledError("its RT Plan Geometry is TREATMENT_DEVICE, so it lies on no patient's scan")
    monitor_units: dict[int, float] = defaultdict(float)
    for group in groups:
        for number, units in group.monitor_units.items():
            monitor_units[number] += (group.fractions or 1) * units
    setups, beams = items(dataset, "PatientSetupSequence"), []
    for item in (item for item in items(dataset, "BeamSequence") if int(item.BeamNumber) in monitor_units):
        own = [each for each in setups if each.get("PatientSetupNumber") == item.get("ReferencedPatientSetupNumber")]
        positions = {text(each, "PatientPosition") or text(each, "PatientAdditionalPosition") for each in own or setups}
        try:
            beams.append(_beam(item, monitor_units[int(item.BeamNumber)], "/".join(positions) or usual_position))
        except _UnmodelledError as error:
            raise _UnmodelledError(f"beam {item.BeamNumber} has {error}") from None
    if not beams:
        raise _UnmodelledError("it has no treatment beams, or gives them no monitor units")
    return tuple(beams)


def _beam(item: Any, monitor_units: float, position: str) -> Beam:
    points = items(item, "ControlPointSequence")
    if len(points) != int(item.NumberOfControlPoints):
        raise EOFError
    energies, isocentres = (_held(points, keyword) for keyword in ("NominalBeamEnergy", "IsocenterPosition"))
    tables_mm = [{float(mm) for point in points if (mm := point.get(keyword)) is not None} for keyword in _TABLE]
    tilts_deg = [(float(point.get(keyword) or 0) + 180) % 360 - 180 for point in points for keyword in _TILTS]
    moves = np.ptp(isocentres, axis=0).max() > 0.1 or max(map(len, tables_mm)) > 1
    faults = {
        f"the radiation type {text(item, 'RadiationType') or 'none'}": text(item, "RadiationType") != "PHOTON",
        **{words: bool(items(item, keyword)) for keyword, words in _ACCESSORIES.items()},
        f"the patient position {position or 'none'}": position not in PATIENT_TO_COUCH,
        "a tilted couch or gantry": any(abs(tilt) > 0.1 for tilt in tilts_deg),
        "no energy or isocentre": not (np.isfinite(energies).all() and np.isfinite(isocentres).all()),
        "an energy that changes": np.ptp(energies) > 0,
        "a moving couch or isocentre, as in helical or robotic delivery": moves,
        "no monitor units": not monitor_units > 0 or len(points) < 2,
        "a meterset in minutes": text(item, "PrimaryDosimeterUnit") == "MINUTE",
    }
    if found := [words for words, applies in faults.items() if applies]:
        raise _UnmodelledError(found[0])
    weights = np.array([point.get("CumulativeMetersetWeight") for point in points], float)
    if len(points) == 2 and np.isnan(weights).any():  # They may be empty, and a single segment needs none.
        weights = np.array([0.0, 1.0])
    if not ((np.diff(weights) >= 0).all() and weights[-1] > 0):
        raise _UnmodelledError("Cumulative Meterset Weights that are empty or do not rise")
    return Beam(
        number=int(item.BeamNumber),
        energy_mv=float(energies[0]),
        unflattened="NON_STANDARD" in (text(one, "FluenceMode") for one in items(item, "PrimaryFluenceModeSequence")),
        source_axis_mm=float(item.get("SourceAxisDistance") or 1000),
        position=position,
        isocentre_mm=tuple(isocentres[0].tolist()),
        monitor_units=weights * (monitor_units / weights[-1]),
        gantry_deg=_gantry_deg(points),
        collimator_deg=np.unwrap(_angles_deg(points, "BeamLimitingDeviceAngle"), period=360),
        couch_deg=np.unwrap(_angles_deg(points, "PatientSupportAngle"), period=360),
        collimators=_collimators(item, points),
        boluses=frozenset(int(bolus.ReferencedROINumber) for bolus in items(item, "ReferencedBolusSequence")),
        wedge=_wedge(item, points),
    )


def _wedge(item: Any, points: list[Any]) -> Wedge | None:
    if not (wedges := items(item, "WedgeSequence")):
        return None
    wedge, inserted = wedges[0], [True]
    kind = text(wedge, "WedgeType") or "STANDARD"
    if len(wedges) > 1 or kind not in ("STANDARD", "MOTORIZED", "DYNAMIC"):
        raise _UnmodelledError("several wedges, or a wedge of an unknown type")
    if wedge.get("WedgeOrientation") is None or not 0 <= (wedge.get("WedgeAngle") or -1) <= 80:
        raise _UnmodelledError("a wedge without a Wedge Angle or a Wedge Orientation")
    for point in points:
        given = [text(one, "WedgePosition") != "OUT" for one in items(point, "WedgePositionSequence")]
        inserted += given[:1] or inserted[-1:]
    factor = float(wedge.get("WedgeFactor") or 0)
    angles_deg = float(wedge.WedgeAngle), float(wedge.WedgeOrientation)
    return Wedge(kind, *angles_deg, factor if 0 < factor < 1 else None, np.array(inserted[1:]))


def _held(points: list[Any], keyword: str) -> np.ndarray:
    """A control point gives only what changes. NaN until the first one that does."""
    values = [np.array(np.nan)]
    for point in points:
        values.append(values[-1] if point.get(keyword) is None else np.array(point.get(keyword), float))
    return np.array(np.broadcast_arrays(*values[1:]))


def _angles_deg(points: list[Any], keyword: str) -> np.ndarray:
    if not np.isfinite(angles := _held(points, keyword)).all():
        raise _UnmodelledError(f"no {keyword}")
    return angles


def _gantry_deg(points: list[Any]) -> np.ndarray:
    angles, direction = list(_angles_deg(points, "GantryAngle")), ""
    for index in range(1, len(points)):
        direction = text(points[index - 1], "GantryRotationDirection") or direction
        turn = (angles[index] - angles[index - 1] + 180) % 360 - 180
        sign = {"CW": 1, "CC": -1}.get(direction, 0)
        # The long way round; or a whole circle, which only a lone pair of control points can mean.
        if sign * turn < -0.01 or (len(points) == 2 and abs(turn) < 1e-6):
            turn += 360 * sign
        angles[index] = angles[index - 1] + turn
    return np.array(angles)


def _collimators(item: Any, points: list[Any]) -> tuple[Collimator, ...]:
    enhanced = items(item, "EnhancedRTBeamLimitingDeviceSequence")
    found = [_enhanced_collimator(device, points) for device in enhanced] or [
        _plain_collimator(device, points) for device in items(item, "BeamLimitingDeviceSequence")
    ]
    collimators = tuple(filter(None, found))
    if not any(one.boundaries_mm is not None for one in collimators) and len({one.axis for one in collimators}) < 2:
        raise _UnmodelledError("no jaws or leaves of a known kind")
    return collimators


def _plain_collimator(device: Any, points: list[Any]) -> Collimator | None:
    if (kind := text(device, "RTBeamLimitingDeviceType")) not in _DEVICE_AXES:
        raise _UnmodelledError(f"a collimator of the type {kind}")
    moves = [items(point, "BeamLimitingDevicePositionSequence") for point in points]
    given = [[one.LeafJawPositions for one in each if text(one, "RTBeamLimitingDeviceType") == kind] for each in moves]
    return _collimator(_DEVICE_AXES[kind], device.get("LeafPositionBoundaries", []) if "MLC" in kind else None, given)


def _enhanced_collimator(device: Any, points: list[Any]) -> Collimator | None:
    """C.36.2.2.19 and 20: a device moves along its own X axis, which is turned by its orientation angle."""
    kinds = {text(code, "CodeValue") for code in items(device, "DeviceTypeCodeSequence")}
    delimiters = items(device, "ParallelRTBeamDelimiterDeviceSequence")
    if not kinds <= {_JAW_PAIR, _LEAF_PAIRS} or any(
        one.get("ParallelRTBeamDelimiterOpeningMode") == "BINARY" for one in delimiters
    ):
        raise _UnmodelledError("a collimator that is circular or fixed, or has single or binary leaves")
    openings = [
        [
            one
            for one in items(point, "EnhancedRTBeamLimitingOpeningSequence")
            if one.ReferencedDeviceIndex == device.DeviceIndex
        ]
        for point in points
    ]
    if any(any(one.get("RTBeamLimitingDeviceOffset") or ()) for each in openings for one in each):
        raise _UnmodelledError("an RT Beam Limiting Device Offset")
    if (angle_deg := round(float(device.get("BeamModifierOrientationAngle") or 0), 1) % 360) not in (0, 90):
        raise _UnmodelledError(f"a Beam Modifier Orientation Angle of {angle_deg:g} degrees")
    given = [[mm for one in each if (mm := one.get("ParallelRTBeamDelimiterPositions"))] for each in openings]
    has_leaves = delimiters and _JAW_PAIR not in kinds
    found = _collimator("X", delimiters[0].ParallelRTBeamDelimiterBoundaries if has_leaves else None, given)
    if found and angle_deg:  # Turned so, its X axis is the collimator's Y, and its Y axis the collimator's -X.
        boundaries_mm = None if found.boundaries_mm is None else -found.boundaries_mm[::-1]
        return Collimator("Y", boundaries_mm, found.positions_mm[..., ::-1])
    return found


def _collimator(axis: str, boundaries: Any, given: list[list[Any]]) -> Collimator | None:
    """`given` has each control point's positions, if it changes them. A device that the beam leaves open has none."""
    rows: list[np.ndarray] = []
    for positions in given:
        rows += [np.array(positions[0], float).reshape(2, -1)] if positions else rows[-1:]
    if not rows:
        return None
    boundaries_mm = None if boundaries is None else np.array(boundaries, float)
    pairs = 1 if boundaries_mm is None else boundaries_mm.size - 1
    if len(rows) < len(given) or any(row.shape != (2, pairs) or not np.isfinite(row).all() for row in rows):
        raise _UnmodelledError("jaw or leaf positions that are missing, or do not match the leaves' boundaries")
    return Collimator(axis, boundaries_mm, np.array(rows))
