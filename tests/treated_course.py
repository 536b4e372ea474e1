"""A generated prostate patient under treatment, as DICOM, with each day's known deformation and dose.

The doses are a hand calculation, and the DVHs are read from analytic shapes. Neither owes anything to the product.
"""

import datetime
from functools import cached_property

import numpy as np
import SimpleITK as sitk
from pydicom import uid
from scipy import ndimage

import dicom_files
import rt_files as rt
from cbct2ct.core.grids import matrix_of
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from clinic_export import box_dose
from dicom_files import item
from small_jobs import lopsided
from structure_files import ellipse, structure_set

UNITS, PRESCRIPTION_GY, FRACTIONS, START = 2000, 50, 25, datetime.date(2024, 3, 11)
PROSTATE = np.array([0.0, -4.0, 0.0])
# Each one's type, centre and radius.
BALLS = {
    "CTV": ("CTV", PROSTATE, 22),
    "PTV": ("PTV", PROSTATE, 27),
    "Rectum": ("ORGAN", np.add(PROSTATE, (0, 36, 0)), 12),
    "Bladder": ("ORGAN", np.add(PROSTATE, (0, -26, 24)), 16),
    "Femur_L": ("ORGAN", np.array([88.0, -2, -22]), 18),
}
SEEDS = PROSTATE + np.array([[-10, -6, 8], [11, 2, 1], [-2, 9, -10]])


def places(image):
    grid = image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()
    return sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat32, *grid))


def sampled(image, points, order=1, outside=0.0):
    indices = np.moveaxis((points - np.float32(image.GetOrigin())) / np.float32(image.GetSpacing()), -1, 0)[::-1]
    return ndimage.map_coordinates(sitk.GetArrayViewFromImage(image), indices, np.float32, order=order, cval=outside)


def with_values(values, grid):
    image = sitk.GetImageFromArray(values.astype(np.float32))
    image.CopyInformation(grid)
    return image


def weekday(number):
    return np.busday_offset(START, number - 1).item()


def record(number, plan="rp", *, fraction=None, date=None, time="1200", units=(UNITS / FRACTIONS,) * 4, name=None):
    """The treatment record of a fraction."""
    beams = [
        item(
            ReferencedBeamNumber=beam,
            CurrentFractionNumber=fraction or number,
            DeliveredPrimaryMeterset=f"{given:g}",
            TreatmentDeliveryType="TREATMENT",
        )
        for beam, given in enumerate(units, start=1)
    ]
    when = {"TreatmentDate": f"{date or weekday(number):%Y%m%d}", "TreatmentTime": time}
    return dicom_files.dicom_object(
        uid.RTBeamsTreatmentRecordStorage,
        "RTRECORD",
        name=name or f"record {number}",
        ReferencedRTPlanSequence=rt.reference(plan),
        TreatmentSessionBeamSequence=beams,
        **when,
    )


class Anatomy:
    """The patient, thinner by `loss_mm` at the skin, with a prostate that has moved by `shift_mm` against the bones."""

    def __init__(self, patient, loss_mm=0.0, shift_mm=(0, 0, 0)):
        self.patient, self.loss_mm, self.shift_mm = patient, loss_mm, np.float32(shift_mm)
        self.image, self.is_deformed = patient.ct, loss_mm or self.shift_mm.any()
        if self.is_deformed:
            self.image = with_values(sampled(patient.fine, self.origins(places(patient.ct)), outside=-1000), patient.ct)

    def origins(self, points):
        """Where the tissue at these points was on the first CT."""
        radius = np.linalg.norm(points[..., :2], axis=-1, keepdims=True)
        outwards = points * np.float32([1, 1, 0]) / np.maximum(radius, 1)
        outer = np.clip(
            (np.linalg.norm(points[..., :2] / np.float32([160, 105]), axis=-1, keepdims=True) - 0.4) / 0.55, 0, 1
        )
        inner = np.clip(
            (55 - np.linalg.norm(points - np.float32(PROSTATE + self.shift_mm), axis=-1, keepdims=True)) / 28, 0, 1
        )
        freedom = sampled(self.patient.freedom, points, outside=1)[..., None]
        return points + (self.loss_mm * outer * outwards - inner * self.shift_mm) * freedom

    def today(self, points):
        found = points.copy()
        for _ in range(60 if self.is_deformed else 0):
            found += 0.4 * (points - self.origins(found))
        return found

    @cached_property
    def points(self):
        """Where each structure's points are today."""
        return {title: self.today(points) for title, points in self.patient.points.items()}


class TreatedPatient:
    def __init__(self, folder, *, seed=5, pixel_mm=2.5, slice_mm=3.0, dose_mm=4.0, seeds=True, gland=True):
        self.folder, self.pixel_mm, self.seed, self.given = folder, pixel_mm, seed, []
        self.fine = lopsided(
            generate_patient("pelvis", seed, spacing_mm=(pixel_mm, pixel_mm, slice_mm / 2), length_mm=140)
        )
        points, hu = places(self.fine), sitk.GetArrayFromImage(self.fine)

        def paint(centre, radius_mm, value):
            hu[:] += np.clip(
                (radius_mm - np.linalg.norm(points - np.float32(centre), axis=-1)) / pixel_mm + 0.5, 0, 1
            ) * (value - hu)

        hu[
            (points[..., 1] > 118) | ((hu < -150) & (points[..., 1] > 100))
        ] = -1000  # No couch, which would move with the skin.
        paint(PROSTATE, 36, -90)
        for name, value in ({"Bladder": 10, "Rectum": 25, "CTV": 40} if gland else {}).items():
            paint(*BALLS[name][1:], value)
        for centre in SEEDS[: 3 * seeds]:
            paint(centre, 1.8, 3000)
        self.fine = with_values(hu, self.fine)
        self.ct = sitk.Round(sitk.BinShrink(self.fine, (1, 1, 2)))
        bone = ndimage.binary_opening(sitk.GetArrayViewFromImage(self.ct) > 140) & (
            np.linalg.norm(places(self.ct) - PROSTATE, axis=-1) > 30
        )
        away_mm = ndimage.distance_transform_edt(~bone, self.ct.GetSpacing()[::-1])
        self.freedom = with_values(np.clip(away_mm / 16, 0, 1), self.ct)
        size = [int(mm / dose_mm) for mm in (390, 260, 110)]
        self.grid = rt.dose_image(lambda *_: 0, size=size, spacing=(dose_mm,) * 3, centre=PROSTATE)
        self.points = {name: self.inside(*ball[1:]) for name, ball in BALLS.items()}
        self.planned = self.plan("", Anatomy(self), FRACTIONS)

    @staticmethod
    def inside(centre, radius_mm):
        points = np.random.default_rng(0).uniform(-radius_mm, radius_mm, (40000, 3))
        return np.float32(points[np.linalg.norm(points, axis=1) < radius_mm] + centre)

    def plan(self, name, anatomy, fractions, *, date="20240301", offset_mm=(0, 0, 0), **more):
        """Export a CT of this anatomy, whose frame is `offset_mm` from the first's, with a plan. Gives its dose."""
        self.current, self.offset_mm, self.isocentre = name, np.array(offset_mm), PROSTATE + anatomy.shift_mm
        ct, gy = sitk.Image(anatomy.image), box_dose(anatomy.image, self.isocentre, self.grid)
        # A replan gives the isocentre the same dose.
        self.scale = (
            self.planned.EvaluateAtPhysicalPoint(PROSTATE) / gy.EvaluateAtPhysicalPoint(self.isocentre) if name else 1
        )
        exported = gy * (self.scale * fractions / FRACTIONS)
        for image in (ct, exported):
            image.SetOrigin(np.add(image.GetOrigin(), offset_mm).tolist())
        dicom_files.write_series(self.folder / f"ct{name}", ct, kind="ct", name=f"ct{name}", date=date)
        planes, drawn = ct.GetOrigin()[2] + ct.GetSpacing()[2] * np.arange(ct.GetDepth()), []
        for title, (kind, centre, radius) in BALLS.items():
            x, y, z = anatomy.today(np.float32([centre]))[0] + offset_mm
            drawn.append(
                (
                    title,
                    kind,
                    [
                        ellipse(at, np.sqrt(radius**2 - (at - z) ** 2), centre=(x, y))
                        for at in planes
                        if abs(at - z) < radius - 0.05
                    ],
                )
            )
        names = {"frame": f"ct{name}"}
        structures = structure_set(drawn, drawn_on=f"ct{name}", name=f"rs{name}", **names)
        for drawing, colour in zip(
            structures.ROIContourSequence[::-1],
            ([255, 128, 0], [255, 0, 0], [170, 110, 40], [255, 255, 0], [0, 220, 220]),
            strict=True,
        ):
            drawing.ROIDisplayColor = colour
        beams = [
            rt.beam(angle, isocentre=self.isocentre + offset_mm, x=(-30, 30), y=(-30, 30))
            for angle in (0, 90, 180, 270)
        ]
        plan = rt.plan(
            beams,
            name=f"rp{name}",
            structures=f"rs{name}",
            units=f"{self.scale * UNITS / FRACTIONS:.4f}",
            **names,
            **more,
        )
        plan.FractionGroupSequence[0].NumberOfFractionsPlanned, plan.RTPlanLabel = fractions, f"Prostate{name}"
        plan.DoseReferenceSequence = [item(TargetPrescriptionDose=PRESCRIPTION_GY * fractions / FRACTIONS)]
        for role, dataset in {
            "rs": structures,
            "rp": plan,
            "rd": rt.dose(exported, name=f"rd{name}", plan=f"rp{name}", **names),
        }.items():
            rt.saved(dataset, self.folder / "rt" / f"{role}{name}")
        return gy

    def treat(self, number, anatomy, *, couch_mm=None, time="0900", name=None, severity=0.5, spoil=None):
        """Export a day's CBCT and REG. The isocentre lies `couch_mm` from where the first plan has it on the bones."""
        name, isocentre = name or f"fx{number}", self.isocentre if couch_mm is None else PROSTATE + couch_mm
        day = simulate_pair(
            anatomy.image,
            100 * self.seed + number,
            pixel_mm=self.pixel_mm,
            length_mm=110,
            severity=severity,
            field_radius_mm=215,
        )
        cbct = spoil(day.cbct) if spoil else day.cbct
        dicom_files.write_series(self.folder / name, cbct, name=name, date=f"{weekday(number):%Y%m%d}", SeriesTime=time)
        matrix = matrix_of(day.cbct_to_ct)
        matrix[:3, 3] += self.isocentre + self.offset_mm - isocentre
        frames = {name: matrix, f"ct{self.current}": np.eye(4)}
        rt.saved(
            dicom_files.registration(frames, registered=f"ct{self.current}", name=f"{name} reg"),
            self.folder / name / "reg",
        )
        gy = box_dose(anatomy.image, isocentre, self.grid) * (self.scale / FRACTIONS)
        self.given.append({title: sampled(gy, points) for title, points in anatomy.points.items()})
        return day

    def known(self, name, days=slice(None)):
        """A structure's figures for the dose that these days gave."""
        gy = np.sum([day[name] for day in self.given[days]], axis=0)
        return {
            "dmean_gy": float(gy.mean()),
            "d95_gy": float(np.percentile(gy, 5)),
            "d2_gy": float(np.percentile(gy, 98)),
        }
