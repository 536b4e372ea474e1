"""RT Beams Treatment Records (DICOM PS3.3 C.8.8.17 and C.8.8.21): what the linac gave, and when."""

from typing import Any, NamedTuple

from pydicom import uid

from cbct2ct.core.radiotherapy import Delivery, Source
from cbct2ct.io.dicom.objects import date_of, items, read_object, referenced_uid, source_of, text
from cbct2ct.io.files import File


class TreatmentRecord(NamedTuple):
    """One record. A summary, or a record of imaging alone, has no `deliveries`."""

    file: File
    source: Source
    deliveries: tuple[Delivery, ...]


def read_record(file: File) -> TreatmentRecord:
    """Read an RTRECORD."""
    return read_object(file, "RTRECORD", _record)


def _record(dataset: Any, file: File) -> TreatmentRecord:
    source = source_of(dataset, "", text(dataset, "TreatmentDate"))
    is_of_patient = text(dataset, "TreatmentRecordContentOrigin") != "SIMULATION"
    beams = items(dataset, "TreatmentSessionBeamSequence") if is_of_patient else []
    if is_of_patient and not beams and source.sop_class == uid.RTBeamsTreatmentRecordStorage and source.date:
        beams = [{}]  # It says only that the plan was treated.
    plan_uid, group = (
        referenced_uid(dataset, "ReferencedRTPlanSequence"),
        _whole(dataset, "ReferencedFractionGroupNumber"),
    )
    deliveries = []
    for beam in (one for one in beams if text(one, "TreatmentDeliveryType") in ("", "TREATMENT", "CONTINUATION")):
        points = [dataset, *items(beam, "ControlPointDeliverySequence")[:1]]
        dates = (date_of(text(one, key)) for one in points for key in ("TreatmentDate", "TreatmentControlPointDate"))
        times = (text(one, key) for one in points for key in ("TreatmentTime", "TreatmentControlPointTime"))
        deliveries.append(
            Delivery(
                record_uid=source.uid,
                plan_uid=plan_uid,
                date=next(filter(None, dates), None),
                time=next(filter(None, times), "").replace(":", ""),
                group=group,
                fraction=_whole(beam, "CurrentFractionNumber") or None,
                beam=_whole(beam, "ReferencedBeamNumber"),
                monitor_units=_monitor_units(beam),
            )
        )
    return TreatmentRecord(file, source, tuple(deliveries))


def _whole(dataset: Any, keyword: str) -> int | None:
    return None if (number := dataset.get(keyword)) is None else int(number)


def _monitor_units(beam: Any) -> float | None:
    """The beam's total is optional. Each control point has the running count, which a continuation does not restart."""
    if (units := beam.get("DeliveredPrimaryMeterset")) is not None:
        return float(units)
    counts = [
        count
        for one in items(beam, "ControlPointDeliverySequence")
        if (count := one.get("DeliveredMeterset")) is not None
    ]
    return float(counts[-1] - counts[0]) if len(counts) > 1 else None
