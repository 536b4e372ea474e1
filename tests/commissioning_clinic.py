"""A generated clinic: patients with an old CT, a CBCT and a new CT, and a stand-in for its planning system.

The doses are a hand calculation on whichever CT is given, and owe nothing to the product's engine.
"""

import numpy as np
import pydicom
import SimpleITK as sitk
from scipy import ndimage

import dicom_files
import rt_files as rt
from cbct2ct.core.grids import like, matrix_of, moved
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from clinic_export import UNITS, box_dose
from small_jobs import lopsided
from structure_files import ellipse, structure_set

NEW_FRAME_MM = np.array([12.0, -30.0, 200.0])


def scanned(anatomy, seed):
    """A CT of the anatomy, with its own noise."""
    hu = sitk.GetArrayFromImage(anatomy)
    return like(np.round(hu + np.random.default_rng(seed).normal(0, 10, hu.shape)).astype(np.float32), anatomy)


def translation(mm):
    matrix = np.eye(4)
    matrix[:3, 3] = mm
    return matrix


class ClinicPatient:
    def __init__(self, folder, seed, *, scale):
        self.folder, self.id, self.doses = folder, f"ID-471{seed}", {}
        anatomy = lopsided(generate_patient("pelvis", seed, spacing_mm=(2 / scale, 2 / scale, 3), length_mm=78))
        anatomy.SetSpacing((2, 2, 3))  # A small patient takes little time.
        day = simulate_pair(anatomy, seed, pixel_mm=2, length_mm=64, severity=0.4, field_radius_mm=210 * scale)
        self.cbct, self.to_old = day.cbct, matrix_of(day.cbct_to_ct)
        self.to_new = translation(NEW_FRAME_MM) @ self.to_old
        self.old, self.new = scanned(anatomy, 1), moved(scanned(anatomy, 2), translation(NEW_FRAME_MM))
        self.series("export", self.cbct, kind="cbct")
        self.series("export", self.old, kind="ct", date="20240301")
        self.calculate("export", self.old, self.to_old, frame="ct", scan="ct")
        self.registration("export/reg", "ct", self.to_old)

    def series(self, place, image, **options):
        return dicom_files.write_series(self.folder / place, image, **{"patient": self.id} | options)

    def registration(self, place, frame, matrix):
        dataset = dicom_files.registration(
            {"cbct": matrix, frame: np.eye(4)}, registered=frame, patient=self.id, name=place
        )
        return rt.saved(dataset, self.folder / place)

    def calculate(
        self,
        place,
        ct,
        to_ct,
        *,
        frame,
        scan,
        series_uid=None,
        units=UNITS,
        x=(-30, 30),
        factor=1,
        target="PTV",
        columns=np.s_[:],
        **of_dose,
    ):
        """Export the plan on a CT, with its structures and dose. The isocentre is the CBCT's."""
        isocentre, names = to_ct[:3, 3], {"frame": frame, "patient": self.id}
        planes = ct.GetOrigin()[2] + ct.GetSpacing()[2] * np.arange(ct.GetDepth()) - isocentre[2]

        def ball(offset_mm, radius_mm):
            centre = isocentre[:2] + offset_mm
            inside = planes[abs(planes) < radius_mm]
            return [ellipse(isocentre[2] + z, np.sqrt(radius_mm**2 - z**2), centre=centre) for z in inside]

        drawn = [(target, target, ball((0, 0), 16)), (f"<i>Organ of {self.id}", "ORGAN", ball((42, 0), 12))]
        structures = structure_set(drawn, drawn_on=scan, name=f"{place} rs", **names)
        if series_uid:
            study = structures.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
            study.RTReferencedSeriesSequence[0].SeriesInstanceUID = series_uid
        beams = [rt.beam(angle, isocentre=isocentre, x=x, y=(-30, 30)) for angle in (0, 90, 180, 270)]
        plan = rt.plan(beams, name=f"{place} rp", structures=f"{place} rs", units=units, **names)
        gy = self.hand_calculation(ct, isocentre)[columns] * factor
        dose = rt.dose(gy, name=f"{place} rd", plan=f"{place} rp", **names, **of_dose)
        for name, dataset in {"rs": structures, "rp": plan, "rd": dose}.items():
            rt.saved(dataset, self.folder / place / name)
        return self.folder / place

    def hand_calculation(self, ct, isocentre):
        if (key := (sitk.Hash(ct), *isocentre)) not in self.doses:
            # Short of the skin, where the hand calculation has a step.
            grid = rt.dose_image(lambda *_: 0, size=(30, 16, 12), spacing=(4, 4, 4), centre=isocentre)
            hu = sitk.GetArrayFromImage(ct)  # It would give no dose in gas.
            ct = like(np.where(ndimage.binary_fill_holes(hu > -890, axes=(1, 2)), hu.clip(-890), hu), ct)
            self.doses[key] = box_dose(ct, isocentre, grid)
        return self.doses[key]

    def calculate_on_synthetic(self, place, converted, **options):
        """Import the synthetic CT in a `converted` case's folder, and calculate the plan on it."""
        series_uid = pydicom.dcmread(next(converted.glob("dicom/*"))).SeriesInstanceUID
        sct = sitk.DICOMOrient(sitk.ReadImage(converted / "sct.nii.gz", sitk.sitkFloat32), "LPS")
        return self.calculate(
            place, sct, np.eye(4), **{"frame": "cbct", "scan": "", "series_uid": series_uid} | options
        )

    def calculate_on_new(self, place, **options):
        return self.calculate(place, self.new, self.to_new, frame="new", scan="new", **options)

    def calculate_all(self, converted):
        self.series("new_ct", self.new, kind="ct", name="new")
        self.calculate_on_new("on_ct")
        self.calculate_on_synthetic("on_sct", converted)
        self.calculate_on_synthetic("recalculated", converted)
        self.registration("reg.dcm", "new", self.to_new)
