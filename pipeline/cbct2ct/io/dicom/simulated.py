"""A simulated patient's DICOM export, as a planning system and a linac would write it."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset

from cbct2ct.core.radiotherapy import Beam, Collimator, Source, Structure
from cbct2ct.io.dicom.estimate_writer import dose_object, registration_object
from cbct2ct.io.dicom.structure_writer import structure_set_object
from cbct2ct.io.dicom.writer import (
    REQUIRED_ATTRIBUTES,
    decimals,
    derived_object,
    image_references,
    item,
    write_object,
    write_simulated_series,
)

_LABEL, _TIME = "Simulated", "090000"
_PATIENT = {"PatientName": "SIMULATED PATIENT", "PatientID": "SIMULATED", "PatientPosition": "HFS"}
_NO_ACCESSORIES = dict.fromkeys(("NumberOfWedges", "NumberOfCompensators", "NumberOfBoli", "NumberOfBlocks"), 0)


class SimulatedExport:
    """Writes the planning `ct` of that `date` into `folder`. The plan is added before any record."""

    def __init__(self, folder: Path, ct: sitk.Image, date: datetime.date) -> None:
        self._folder, self._date, self._plan = folder, date, Dataset()
        self._study = item(**dict.fromkeys(REQUIRED_ATTRIBUTES) | _PATIENT, StudyInstanceUID=uid.generate_uid(None))
        self._study.StudyDate, self._records_uid, model = _day(date), uid.generate_uid(None), "planning CT"
        self._ct = write_simulated_series(ct, folder / "planning", study=self._study, model=model, day=_day(date))

    def add_plan(
        self,
        structures: Sequence[Structure],
        beams: Sequence[Beam],
        dose_gy: sitk.Image,
        *,
        fractions: int,
        prescription_gy: float,
    ) -> None:
        """Write the structure set, a plan of static `beams`, and its dose."""
        drawn = structure_set_object(structures, self._ct)
        drawn.StructureSetLabel = "Pelvis"
        plan = self._plan = self._new(uid.RTPlanStorage, "RTPLAN")
        plan.update(item(RTPlanLabel="Prostate", RTPlanDate=_day(self._date), RTPlanTime=_TIME))
        plan.RTPlanGeometry, plan.ReferencedStructureSetSequence = "PATIENT", _reference(drawn)
        target = item(DoseReferenceNumber=1, DoseReferenceStructureType="SITE", DoseReferenceType="TARGET")
        target.TargetPrescriptionDose, plan.DoseReferenceSequence = decimals([prescription_gy]), [target]
        plan.PatientSetupSequence = [item(PatientSetupNumber=1, PatientPosition=self._study.PatientPosition)]
        group = item(FractionGroupNumber=1, NumberOfFractionsPlanned=fractions, NumberOfBeams=len(beams))
        group.NumberOfBrachyApplicationSetups, plan.FractionGroupSequence = 0, [group]
        group.ReferencedBeamSequence = [
            item(ReferencedBeamNumber=one.number, BeamMeterset=f"{one.monitor_units[-1] / fractions:.2f}")
            for one in beams
        ]
        plan.BeamSequence = [*map(_beam, beams)]
        dose = dose_object(dose_gy, like=self._ct.inherited, plans=[Source(plan.SOPInstanceUID)], meaning="")
        dose.DoseComment = _LABEL
        for name, dataset in {"RS": drawn, "RP": plan, "RD": dose}.items():
            self._write(dataset, f"planning/{name}.dcm", self._date)

    def add_cbct(self, name: str, cbct: sitk.Image, cbct_to_ct: np.ndarray, date: datetime.date) -> None:
        """Write a CBCT into the folder `name`, with the registration by which the patient was treated."""
        about: dict[str, Any] = {"study": self._study, "model": "CBCT", "day": _day(date)}
        series, ct = write_simulated_series(cbct, self._folder / name, **about), self._ct
        fixed = ct.inherited, ct.attributes.SeriesInstanceUID, image_references(ct.slice_uids)
        match = registration_object(cbct_to_ct, moving=series, fixed=fixed, label="Match on the bones")
        match.ContentLabel = _LABEL.upper()
        self._write(match, f"{name}/REG.dcm", date)

    def add_record(self, fraction: int, date: datetime.date) -> None:
        """Write the treatment record of a fraction that was given as planned."""
        record, (group,) = self._new(uid.RTBeamsTreatmentRecordStorage, "RTRECORD"), self._plan.FractionGroupSequence
        del record.FrameOfReferenceUID, record.PositionReferenceIndicator
        record.update(item(TreatmentDate=_day(date), TreatmentTime=_TIME, PrimaryDosimeterUnit="MU"))
        record.SeriesInstanceUID, record.InstanceNumber = self._records_uid, fraction
        record.NumberOfFractionsPlanned = group.NumberOfFractionsPlanned
        record.ReferencedRTPlanSequence = _reference(self._plan)
        unnamed = dict.fromkeys(("Manufacturer", "InstitutionName", "ManufacturerModelName", "DeviceSerialNumber"))
        record.TreatmentMachineSequence = [item(TreatmentMachineName=_LABEL, **unnamed)]
        record.TreatmentSessionBeamSequence = [
            _delivered(beam, share.BeamMeterset, fraction, date)
            for beam, share in zip(self._plan.BeamSequence, group.ReferencedBeamSequence, strict=True)
        ]
        self._write(record, f"records/RT{fraction:02d}.dcm", self._date)

    def _new(self, sop_class: str, modality: str) -> Dataset:
        dataset = derived_object(self._ct.inherited, sop_class, modality, number=1, description=_LABEL)
        del dataset.ContentDate, dataset.ContentTime
        dataset.OperatorsName = None
        return dataset

    def _write(self, dataset: Dataset, name: str, date: datetime.date) -> None:
        """Not under our own name, since a dose or registration of ours is never taken as an input."""
        del dataset.SoftwareVersions
        dataset.update(item(Manufacturer=_LABEL, SeriesDescription=_LABEL, SeriesDate=_day(date)))
        if "ContentDate" in dataset:
            dataset.ContentDate = _day(date)
        write_object(dataset, self._folder / name)


def _day(date: datetime.date) -> str:
    return f"{date:%Y%m%d}"


def _reference(dataset: Dataset) -> list[Dataset]:
    return image_references([dataset.SOPInstanceUID], dataset.SOPClassUID)


def _device(collimator: Collimator, **attributes: Any) -> Dataset:
    kind = "ASYM" if collimator.boundaries_mm is None else "MLC"
    return item(RTBeamLimitingDeviceType=kind + collimator.axis, **attributes)


def _beam(beam: Beam) -> Dataset:
    devices = [_device(one, NumberOfLeafJawPairs=one.positions_mm.shape[2]) for one in beam.collimators]
    for device, collimator in zip(devices, beam.collimators, strict=True):
        if collimator.boundaries_mm is not None:
            device.LeafPositionBoundaries = decimals(collimator.boundaries_mm)
    first, last = (item(ControlPointIndex=index, CumulativeMetersetWeight=index) for index in (0, 1))
    first.NominalBeamEnergy, first.IsocenterPosition = decimals([beam.energy_mv]), decimals(beam.isocentre_mm)
    first.BeamLimitingDevicePositionSequence = [
        _device(one, LeafJawPositions=decimals(one.positions_mm[0].ravel())) for one in beam.collimators
    ]
    angles = {"Gantry": beam.gantry_deg, "BeamLimitingDevice": beam.collimator_deg, "PatientSupport": beam.couch_deg}
    for part, degrees in (angles | {"TableTopEccentric": np.zeros(1)}).items():
        first.update(item(**{f"{part}Angle": decimals(degrees[:1]), f"{part}RotationDirection": "NONE"}))
    first.update(item(**{f"TableTop{way}Position": None for way in ("Vertical", "Longitudinal", "Lateral")}))
    return item(
        BeamNumber=beam.number,
        BeamType="STATIC",
        RadiationType="PHOTON",
        TreatmentDeliveryType="TREATMENT",
        TreatmentMachineName=_LABEL,
        PrimaryDosimeterUnit="MU",
        SourceAxisDistance=decimals([beam.source_axis_mm]),
        BeamLimitingDeviceSequence=devices,
        FinalCumulativeMetersetWeight=1,
        NumberOfControlPoints=2,
        ControlPointSequence=[first, last],
        **_NO_ACCESSORIES,
    )


def _delivered(beam: Dataset, monitor_units: float, fraction: int, date: datetime.date) -> Dataset:
    when = {"TreatmentControlPointDate": _day(date), "TreatmentControlPointTime": _TIME}
    points = [
        item(SpecifiedMeterset=units, DeliveredMeterset=units, DoseRateSet=None, DoseRateDelivered=None, **when)
        for units in (0, monitor_units)
    ]
    devices = [
        item(RTBeamLimitingDeviceType=one.RTBeamLimitingDeviceType, NumberOfLeafJawPairs=one.NumberOfLeafJawPairs)
        for one in beam.BeamLimitingDeviceSequence
    ]
    return item(
        **{keyword: beam.get(keyword) for keyword in ("BeamType", "RadiationType", "TreatmentDeliveryType")},
        ReferencedBeamNumber=beam.BeamNumber,
        CurrentFractionNumber=fraction,
        TreatmentTerminationStatus="NORMAL",
        TreatmentVerificationStatus=None,
        DeliveredPrimaryMeterset=monitor_units,
        BeamLimitingDeviceLeafPairsSequence=devices,
        NumberOfControlPoints=len(points),
        ControlPointDeliverySequence=points,
        **_NO_ACCESSORIES,
    )
