"""A clinic's DICOM export of one generated patient: CBCT, planning CT, structures, plan and dose."""

import numpy as np
import SimpleITK as sitk

import dicom_files
import rt_files as rt
from cbct2ct.core.grids import matrix_of
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.day import density_grid, planned_density
from cbct2ct.io.dicom.plan import read_plan
from cbct2ct.io.files import File
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from small_jobs import lopsided
from structure_files import ellipse, structure_set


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
        plan = read_plan(File(str(rt.saved(rt.plan(beams, units=2000), folder / "rt" / "rp")), 0))
        grid = rt.dose_image(lambda *_: 0, size=(70, 50, 25), spacing=(4, 4, 4), centre=self.isocentre)
        (self.dose,) = calculate_doses(plan.beams, [planned_density(self.ct, [], density_grid(self.ct, []))], grid)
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
