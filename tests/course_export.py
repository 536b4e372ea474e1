"""A course of treatment as tiny DICOM files, for tests of which inputs are chosen. Each object goes by a name."""

import os

import numpy as np
from pydicom import uid

import rt_files as rt
from cbct2ct.cases.find import conversion_cases
from dicom_files import ct_slices, dicom_object, item, marker_image, registration, save, uid_of
from structure_files import ellipse, structure_set

LATIN_1 = os.fsdecode(b"M\xfcller")
DOSE = rt.dose_image(lambda x, y, z: 10 + 0.1 * x, size=(4, 4, 3))
SLICES = 6


def shift(mm):
    matrix = np.eye(4)
    matrix[0, 3] = mm
    return matrix


def images(name, patient="ID-4711", count=SLICES):
    return [item(ReferencedSOPInstanceUID=uid_of(patient, name, number)) for number in range(count)]


class Course:
    def __init__(self, folder, patient="ID-4711"):
        self.folder, self.patient, self.names = folder, patient, {}

    def put(self, name, dataset, place="rt"):
        self.names[dataset.SOPInstanceUID] = name
        return rt.saved(dataset, self.folder / place / f"{dataset.SOPInstanceUID[-9:]}.dcm")

    def scan(self, name, date, *, kind="cbct", place=None, plan=None, image=None, **more):
        if plan:
            more["ReferencedInstanceSequence"] = rt.reference(
                plan, self.patient, ReferencedSOPClassUID=uid.RTPlanStorage
            )
        image = marker_image(seed=len(self.names)) if image is None else image
        slices = ct_slices(image, kind=kind, name=name, patient=self.patient, date=date, **more)
        self.names[slices[0].SeriesInstanceUID] = name
        return save(slices, self.folder / (place or name), prefix=f"{slices[0].SeriesInstanceUID[-8:]}-")

    def structures(self, name, scan, *, frame=None, place="rt", drawn=None, **more):
        drawn = drawn or [("PTV", "PTV", [ellipse(z, 5, points=6) for z in (-97, -94)])]
        dataset = structure_set(drawn, frame=frame or scan, drawn_on=scan, patient=self.patient, name=name)
        dataset.update(item(**more))
        return self.put(name, dataset, place)

    def plan(self, name, structures, frame, *, approved=None, place="rt", **more):
        if approved:
            more = {"ApprovalStatus": "APPROVED", "ReviewDate": approved} | more
        beams = [rt.beam(0), rt.beam(90)]
        dataset = rt.plan(beams, name=name, structures=structures, frame=frame, patient=self.patient, **more)
        dataset.FractionGroupSequence[0].NumberOfFractionsPlanned = 5
        return self.put(name, dataset, place)

    def dose(self, name, plan, frame, *, share=1.0, place="rt", **more):
        dataset = rt.dose(DOSE * share, name=name, plan=plan, frame=frame, patient=self.patient, **more)
        return self.put(name, dataset, place)

    def planning(self, ct="ct", date="20240301", *, place=None, **plan):
        """A CT with its structure set, plan and dose."""
        self.scan(ct, date, kind="ct", place=place)
        self.structures(f"{ct} rs", ct)
        self.plan(f"{ct} rp", f"{ct} rs", ct, **plan)
        self.dose(f"{ct} rd", f"{ct} rp", ct)
        return self

    def reg(self, name, cbct, ct, mm, *, frame=None, by_images=True, count=SLICES, place="rt", **more):
        matrices = {frame or cbct: shift(mm), ct: np.eye(4)}
        dataset = registration(matrices, registered=ct, patient=self.patient, name=name, **more)
        if by_images:
            for one, scan, listed in zip(dataset.RegistrationSequence, (cbct, ct), (count, SLICES), strict=True):
                one.ReferencedImageSequence = images(scan, self.patient, listed)
        return self.put(name, dataset, place)

    def strays(self, place="rt"):
        """Legal objects that are of no use, and files that are not DICOM."""
        others = {"MR": uid.MRImageStorage, "RTRECORD": uid.RTBeamsTreatmentRecordStorage, "SR": uid.BasicTextSRStorage}
        for modality, sop_class in others.items():
            self.put(modality, dicom_object(sop_class, modality, name=modality, patient=self.patient), place)
        (self.folder / place / "Thumbs.db").write_bytes(bytes(range(256)))
        ions = dicom_object(uid.RTIonPlanStorage, "RTPLAN", name="ions", patient=self.patient, RTPlanLabel="ions")
        ions.FrameOfReferenceUID, ions.IonBeamSequence = uid_of("elsewhere"), [item(BeamNumber=1)]
        self.put("ions", ions, place)

    def cases(self, **options):
        """This patient's cases, by their CBCTs' names."""
        found = conversion_cases(source=self.folder, ct=None, find_ct=True, mask_method="threshold", **options)
        return {self.names[case.cbct.series.uid]: case for case in found if case.cbct.series.uid in self.names}

    def case(self, **options):
        (case,) = self.cases(**{"dose": True} | options).values()
        return case

    def used(self, case):
        """The names of a case's inputs, by role."""
        return {role: " + ".join(sorted(self.names[one.uid] for one in own)) for role, own in case.sources().items()}
