"""The inputs of speed.py: one generated patient at three sizes, each with ten times the voxels of the last."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import Grid, as_whole_numbers, like, matrix_of
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.densities import density_grid, planned_density
from cbct2ct.io.dicom.plan import read_plan
from cbct2ct.io.files import File
from cbct2ct.io.images import read_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from common import data_folder, planning_ct

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # Their DICOM writers use pydicom alone.
import dicom_files
import rt_files
import structure_files
from commissioning_clinic import ClinicPatient

BATCH_CASES = 3
SERIES_FILES = 50


class Size(NamedTuple):
    cbct: tuple[int, ...]
    cbct_mm: tuple[float, ...]
    ct: tuple[int, ...]
    ct_mm: tuple[float, ...]
    dose_mm: float
    files: int


SIZES = {
    "small": Size((160, 160, 27), (2.8, 2.8, 4), (162, 162, 50), (3, 3, 5), 7.5, 100),
    "usual": Size((384, 384, 47), (1.15, 1.15, 3), (512, 512, 50), (1, 1, 5), 3.5, 1000),
    "large": Size((512, 512, 264), (1, 1, 1), (512, 512, 500), (1, 1, 1), 1.625, 10_000),
}


def write_inputs(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cbct, ct = write_generated(SIZES[name], folder) if name in SIZES else write_public(name, folder)
    (folder / "pair").mkdir()
    for role, path in {"cbct": cbct, "ct": ct}.items():
        sitk.WriteImage(as_whole_numbers(read_image(path)), folder / "pair" / f"{role}.nii.gz")
    if name == "small":
        write_clinic(folder / "clinic")
    rt = {"rtstruct": "export/rt/rs.dcm"} if name in SIZES else {}
    rows = [{"case": f"c{n}", "cbct": str(cbct), "ct": str(ct), **rt} for n in range(BATCH_CASES)]
    write_csv(folder / "batch.csv", rows)


def write_public(case: str, folder: Path) -> tuple[Path, Path]:
    cbct, ct = data_folder() / "cases" / case / "cbct.nii.gz", planning_ct(case, folder)
    write_csv(folder / "export" / "manifest.csv", [{"case": case, "cbct": str(cbct), "ct": str(ct)}])
    return cbct, ct


def write_generated(size: Size, folder: Path) -> tuple[Path, Path]:
    patient = generate_patient("pelvis", 808, spacing_mm=(1.5, 1.5, 2), length_mm=520)
    middle = patient[:, :, 45:215]  # Too short to leave the isocentre much room, so the scan shows the pelvis.
    day = simulate_pair(middle, 808, length_mm=270, severity=0.7, field_radius_mm=220, motion_mm=3)
    cbct, truth = (scanned(image, size.cbct, size.cbct_mm) for image in (day.cbct, day.ct))
    ct, export = scanned(patient, size.ct, size.ct_mm), folder / "export"
    dicom_files.write_series(export / "cbct", cbct)
    dicom_files.write_series(export / "ct", ct, kind="ct")
    for name, image in {"truth.nii.gz": truth, "body.nii.gz": truth > -500, "cbct.mha": cbct}.items():
        sitk.WriteImage(image, folder / name, useCompression=True)
    write_treatment(size, ct, day.cbct_to_ct.TransformPoint((0, 0, 0)), folder)
    setup = sitk.CompositeTransform(day.cbct_to_ct).GetBackTransform()
    registration = dicom_files.registration({"cbct": matrix_of(setup), "ct": np.eye(4)}, registered="ct")
    rt_files.saved(registration, export / "rt" / "reg.dcm")
    write_archive(folder / "archive", size.files)
    return export / "cbct", export / "ct"


def write_archive(folder: Path, files: int) -> Path:
    for number in range(files // SERIES_FILES):
        stack = dicom_files.marker_image(size=(64, 64, SERIES_FILES))
        dicom_files.write_series(folder, stack, name=f"day{number}", patient=f"P{number // 5}")
    return folder


def write_clinic(folder: Path) -> None:
    """Two small patients for a commissioning's first run, before the planning system has calculated."""
    for name, seed, scale in ("p1", 2, 0.5), ("p2", 5, 0.62):
        ClinicPatient(folder / name, seed, scale=scale)
    shutil.copy(Path(__file__).parents[1] / "data_manifests" / "commissioning.csv", folder)


def scanned(image: sitk.Image, size: tuple[int, ...], spacing_mm: tuple[float, ...]) -> sitk.Image:
    """About the origin, with each voxel's own noise, so that files compress no better than real ones."""
    origin_mm = (1 - np.array(size)) / 2 * spacing_mm
    grid = Grid(size, tuple(origin_mm), spacing_mm, image.GetDirection())
    moved = sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *grid[1:], -1000)
    hu = sitk.GetArrayFromImage(moved)
    hu += 8 * np.random.default_rng(0).standard_normal(hu.shape, np.float32) * (hu > -1000)
    return as_whole_numbers(like(hu, moved))


def write_treatment(size: Size, ct: sitk.Image, isocentre_mm: tuple[float, ...], folder: Path) -> None:
    """A modulated arc, nine structures, its dose, and a dose that is 2% higher and 2 mm away."""
    rt, planes_mm = folder / "export" / "rt", ct.GetOrigin()[2] + ct.GetSpacing()[2] * np.arange(ct.GetDepth())

    def ball(x_mm: float, y_mm: float, radius_mm: float) -> list[np.ndarray]:
        x, y, z = np.add(isocentre_mm, (x_mm, y_mm, 0))
        return [
            structure_files.ellipse(at, np.sqrt(radius_mm**2 - (at - z) ** 2), centre=(x, y))
            for at in planes_mm[np.abs(planes_mm - z) < radius_mm]
        ]

    organs = [(f"Organ {n}", "ORGAN", ball(80 * np.cos(n), 45 * np.sin(n), 14 + 4 * n)) for n in range(7)]
    structures = [("PTV", "PTV", ball(0, 0, 35)), *organs, ("Body", "EXTERNAL", ball(0, 0, 95))]
    rt_files.saved(structure_files.structure_set(structures, frame="ct", drawn_on="ct"), rt / "rs.dcm")
    gantry_deg = np.linspace(181, 539, 178)
    leaves = [(mm - 25, mm + 25) for mm in 15 * np.sin(np.radians(gantry_deg) * 5)]
    arc = rt_files.beam(gantry_deg, isocentre=isocentre_mm, leaves=leaves, direction="CW")
    plan = read_plan(File(str(rt_files.saved(rt_files.plan([arc], units=10_000), rt / "rp.dcm")), 0))
    counts = [round(side_mm / size.dose_mm) for side_mm in (380, 260, 160)]
    grid = rt_files.dose_image(lambda *_: 0, size=counts, spacing=[size.dose_mm] * 3, centre=isocentre_mm)
    (dose,) = calculate_doses(plan.beams, [planned_density(ct, [], density_grid(ct, []))], grid)
    rt_files.saved(rt_files.dose(dose), rt / "rd.dcm")
    today = sitk.Resample(dose, sitk.TranslationTransform(3, (1.2, -1.0, 1.2))) * 1.02
    rt_files.saved(rt_files.dose(today), folder / "today.dcm")
