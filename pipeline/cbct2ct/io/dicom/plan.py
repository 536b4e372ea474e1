"""RT Plans (DICOM PS3.3 C.8.8.9 to C.8.8.14), as the photon beams that the dose engine can model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbct2ct.core.radiotherapy import PATIENT_TO_COUCH, Beam, Collimator, Person
from cbct2ct.io.dicom.objects import items, person_of, read_object, referenced_uid, text
from cbct2ct.io.files import File

_ACCESSORIES = {
    "WedgeSequence": "a wedge",
    "BlockSequence": "a block",
    "CompensatorSequence": "a compensator",
    "ApplicatorSequence": "a cone or applicator",
}
_TILTS = ("GantryPitchAngle", "TableTopPitchAngle", "TableTopRollAngle", "TableTopEccentricAngle")
_DEVICE_AXES = dict.fromkeys(("X", "ASYMX", "MLCX", "MLCX1", "MLCX2"), "X") | dict.fromkeys(("Y", "ASYMY", "MLCY"), "Y")


@dataclass(frozen=True, eq=False)
class RTPlan:
    """A plan's treatment beams, and what it refers to."""

    file: File
    uid: str
    person: Person
    frame_uid: str | None
    structure_set_uid: str
    beams: tuple[Beam, ...]
    unmodelled: str | None  # What it has that the engine lacks. It then has no `beams`.


class _UnmodelledError(Exception):
    """The plan has something that the engine lacks."""


def read_plan(file: File) -> RTPlan:
    """Read an RTPLAN. One that the engine cannot model says why."""
    return read_object(file, "RTPLAN", _plan)


def _plan(dataset: Any, file: File) -> RTPlan:
    try:
        beams, unmodelled = _beams(dataset), None
    except _UnmodelledError as error:
        beams, unmodelled = (), str(error)
    uid, frame_uid = text(dataset, "SOPInstanceUID"), text(dataset, "FrameOfReferenceUID") or None
    structure_set_uid = referenced_uid(dataset, "ReferencedStructureSetSequence")
    return RTPlan(file, uid, person_of(dataset), frame_uid, structure_set_uid, beams, unmodelled)


def _beams(dataset: Any) -> tuple[Beam, ...]:
    for keyword, words in ("IonBeamSequence", "proton or ion beams"), ("ApplicationSetupSequence", "brachytherapy"):
        if items(dataset, keyword):
            raise _UnmodelledError(f"it has {words}")
    monitor_units: Counter[int] = Counter()
    for group in items(dataset, "FractionGroupSequence"):
        for item in items(group, "ReferencedBeamSequence"):
            fractions = int(group.get("NumberOfFractionsPlanned") or 1)
            monitor_units[int(item.ReferencedBeamNumber)] += fractions * float(item.get("BeamMeterset") or 0)  # type: ignore[assignment]
    setups = items(dataset, "PatientSetupSequence")
    beams = []
    for item in items(dataset, "BeamSequence"):
        if text(item, "TreatmentDeliveryType") in ("", "TREATMENT"):
            own = [each for each in setups if each.PatientSetupNumber == item.get("ReferencedPatientSetupNumber")]
            position = "/".join({text(each, "PatientPosition") for each in own or setups})
            try:
                beams.append(_beam(item, monitor_units[int(item.BeamNumber)], position))
            except _UnmodelledError as error:
                raise _UnmodelledError(f"beam {item.BeamNumber} has {error}") from None
    if not beams:
        raise _UnmodelledError("it has no treatment beams")
    return tuple(beams)


def _beam(item: Any, monitor_units: float, position: str) -> Beam:
    points = items(item, "ControlPointSequence")
    if len(points) != int(item.NumberOfControlPoints):
        raise EOFError
    energies, isocentres = (_held(points, keyword) for keyword in ("NominalBeamEnergy", "IsocenterPosition"))
    table_mm = {float(mm) for point in points if (mm := point.get("TableTopLongitudinalPosition")) is not None}
    tilts_deg = [(float(point.get(keyword) or 0) + 180) % 360 - 180 for point in points for keyword in _TILTS]
    moves = np.ptp(isocentres, axis=0).max() > 0.1 or len(table_mm) > 1
    faults = {
        f"the radiation type {text(item, 'RadiationType') or 'none'}": text(item, "RadiationType") != "PHOTON",
        **{words: bool(items(item, keyword)) for keyword, words in _ACCESSORIES.items()},
        f"the patient position {position or 'none'}": position not in PATIENT_TO_COUCH,
        "a tilted couch or gantry": any(abs(tilt) > 0.1 for tilt in tilts_deg),
        "no energy or isocentre": not (np.isfinite(energies).all() and np.isfinite(isocentres).all()),
        "an energy that changes": np.ptp(energies) > 0,
        "a moving couch or isocentre, as in helical or robotic delivery": moves,
        "no monitor units": not monitor_units > 0 or len(points) < 2,
    }
    if found := [words for words, applies in faults.items() if applies]:
        raise _UnmodelledError(found[0])
    weights = np.array([point.CumulativeMetersetWeight for point in points], float)
    if not ((np.diff(weights) >= 0).all() and weights[-1] > 0):
        raise ValueError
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
    )


def _held(points: list[Any], keyword: str) -> np.ndarray:
    """A control point gives only what changes. NaN until the first one that does."""
    values = [np.array(np.nan)]
    for point in points:
        values.append(values[-1] if point.get(keyword) is None else np.array(point.get(keyword), float))
    return np.array(np.broadcast_arrays(*values[1:]))


def _angles_deg(points: list[Any], keyword: str) -> np.ndarray:
    if not np.isfinite(angles := _held(points, keyword)).all():
        raise ValueError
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
    collimators = []
    for device in items(item, "BeamLimitingDeviceSequence"):
        kind = text(device, "RTBeamLimitingDeviceType")
        rows: list[np.ndarray] = []
        if kind not in _DEVICE_AXES:
            raise _UnmodelledError(f"a collimator of the type {kind}")
        for point in points:
            moved = items(point, "BeamLimitingDevicePositionSequence")
            given = [one.LeafJawPositions for one in moved if text(one, "RTBeamLimitingDeviceType") == kind]
            rows += [np.array(given[0], float).reshape(2, -1)] if given else rows[-1:]
        if not rows:  # The machine has it, but this beam leaves it open.
            continue
        boundaries_mm = np.array(device.LeafPositionBoundaries, float) if kind.startswith("MLC") else None
        pairs = 1 if boundaries_mm is None else len(boundaries_mm) - 1
        if np.shape(rows) != (len(points), 2, pairs) or not np.isfinite(rows).all():
            raise ValueError
        collimators.append(Collimator(_DEVICE_AXES[kind], boundaries_mm, np.array(rows)))
    if not any(one.boundaries_mm is not None for one in collimators) and len({one.axis for one in collimators}) < 2:
        raise _UnmodelledError("no jaws or leaves of a known kind")
    return tuple(collimators)
