"""A clinic's DICOM export of one generated patient: CBCT, planning CT, structures, plan and dose."""

import numpy as np
import SimpleITK as sitk
from scipy.special import ndtr

import dicom_files
import rt_files as rt
from cbct2ct.core.grids import matrix_of
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from small_jobs import lopsided
from structure_files import ellipse, structure_set

UNITS = 2000
# Usual for 6 MV and a field of 6 cm: the tissue-maximum ratio by depth in mm, and the Gy of a monitor unit.
TMR, GY_PER_UNIT = ([0, 5, 15, 50, 100, 150, 200, 300], [0.45, 0.85, 1, 0.91, 0.75, 0.6, 0.48, 0.29]), 0.0096


def box_dose(ct, isocentre, grid):
    """Four square fields by a hand calculation, which owes nothing to the product's engine."""
    hu = sitk.GetArrayFromImage(ct)
    density = np.interp(hu, [-1000, 0, 1000], [0, 1, 1.55])
    mm = np.meshgrid(
        *(ct.GetOrigin()[n] + ct.GetSpacing()[n] * np.arange(ct.GetSize()[n]) - isocentre[n] for n in (2, 1, 0)),
        indexing="ij",
    )
    gy = np.zeros(hu.shape)
    for axis, way in (1, 1), (1, -1), (2, 1), (2, -1):
        along = np.s_[:, ::way] if axis == 1 else np.s_[:, :, ::way]
        depth_mm = (density[along].cumsum(axis)[along] - density / 2) * ct.GetSpacing()[2 - axis]
        widening = 1 + way * mm[axis] / 1000
        field = np.prod([ndtr((30 - np.abs(mm[other]) / widening) / 3) for other in (0, 3 - axis)], axis=0)
        gy += UNITS * GY_PER_UNIT * np.interp(depth_mm, *TMR) * (0.02 + 0.98 * field) / widening**2
    image = sitk.GetImageFromArray((gy * (hu > -900)).astype(np.float32))
    image.CopyInformation(ct)
    return sitk.Resample(image, grid)


class Export:
    def __init__(self, folder):
        self.ct = sitk.Round(lopsided(generate_patient("pelvis", 5, spacing_mm=(2.5, 2.5, 4.0), length_mm=130)))
        self.ct.SetOrigin(np.add(self.ct.GetOrigin(), (30, -120, 500)))
        self.day = simulate_pair(self.ct, 12, pixel_mm=2.5, length_mm=80, severity=0.4, field_radius_mm=215)
        self.folder, self.isocentre = folder, self.day.cbct_to_ct.TransformPoint((0, 0, 0))
        dicom_files.write_series(folder / "cbct", self.day.cbct)
        dicom_files.write_series(folder / "ct", self.ct, kind="ct")
        self.balls = {"PTV": ((0, 0, 0), 22), "Blase ü 膀胱": ((45, -10, 5), 18)}
        ring = [*self.ball((-60, 0, 0), 20), *self.ball((-60, 0, 0), 12)]
        self.structures = [
            (name, "PTV" if name == "PTV" else "ORGAN", self.ball(*one)) for name, one in self.balls.items()
        ]
        self.structures += [("<b>ring", "ORGAN", ring), ("Body", "", self.ball((0, 0, 0), 60))]
        self.structures += [("Couch", "SUPPORT", self.ball((0, 150, 0), 9))]
        self.save_structures("rs")
        beams = [rt.beam(angle, isocentre=self.isocentre, x=(-30, 30), y=(-30, 30)) for angle in (0, 90, 180, 270)]
        rt.saved(rt.plan(beams, units=UNITS), folder / "rt" / "rp")
        grid = rt.dose_image(lambda *_: 0, size=(70, 50, 25), spacing=(4, 4, 4), centre=self.isocentre)
        self.dose = box_dose(self.ct, self.isocentre, grid)
        rt.saved(rt.dose(self.dose), folder / "rt" / "rd")

    def ball(self, offset_mm, radius_mm):
        x, y, z = np.add(self.isocentre, offset_mm)
        planes = self.ct.GetOrigin()[2] + 4 * np.arange(self.ct.GetDepth())
        return [
            ellipse(at, np.sqrt(radius_mm**2 - (at - z) ** 2), centre=(x, y))
            for at in planes
            if abs(at - z) < radius_mm
        ]

    def save_structures(self, name, folder=None, **options):
        dataset = structure_set(self.structures, **{"frame": "ct", "drawn_on": "ct", "name": name} | options)
        dataset.SpecificCharacterSet = "ISO_IR 192"
        return rt.saved(dataset, (folder or self.folder) / "rt" / name)

    def registration(self, error_mm=0, name="reg"):
        matrix = matrix_of(self.day.cbct_to_ct)
        matrix[0, 3] += error_mm
        dataset = dicom_files.registration({"cbct": matrix, "ct": np.eye(4)}, registered="ct")
        dataset.SOPInstanceUID = dicom_files.uid_of(name)
        return dataset
