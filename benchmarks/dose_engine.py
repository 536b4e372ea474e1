"""The dose engine: generated plans on the simulated `pelvis_a`, three ARIA plans, and its time beside pydosert's.

CBCT2CT_DATA=FOLDER python benchmarks/dose_engine.py [pelvis[=BUNDLE]] [aria] [arcs] [pydosert]

The last needs `pip install pydosert`.
"""

import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.grids import axial_grid, corners_mm
from cbct2ct.core.radiotherapy import Beam, Collimator
from cbct2ct.dose.analysis.gamma import Criterion, gamma_index
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.densities import density_grid, overrides_in_use, planned_density
from cbct2ct.dose.inputs import read_dose
from cbct2ct.io.dicom.plan import read_plan
from cbct2ct.io.images import read_image
from cbct2ct.io.rt_files import files_at, read_structures
from cbct2ct.planning_ct.patient import patient_alone
from cbct2ct.registration.rigid import register_rigid
from cbct2ct.workflows.convert import convert
from common import data_folder, median_seconds, planning_ct, unpack_dicom

LEAF_BOUNDARIES_MM = np.arange(-40.0, 41, 5)


def generated_beam(gantry_deg: np.ndarray, *, modulated: bool) -> Beam:
    """6 MV at the CBCT's isocentre, in a field of 8 cm. Modulated leaves sweep to and fro."""
    count, zeros = len(gantry_deg), np.zeros(len(gantry_deg))
    jaws_mm = np.broadcast_to([[-40.0], [40.0]], (count, 2, 1))
    middle_mm = 22 * np.sin(np.radians(gantry_deg)[:, None] * 5 + np.linspace(0, 2, len(LEAF_BOUNDARIES_MM) - 1))
    leaves = Collimator("X", LEAF_BOUNDARIES_MM, np.stack([middle_mm - 18, middle_mm + 18], axis=1))
    collimators = (Collimator("X", None, jaws_mm), Collimator("Y", None, jaws_mm), *[leaves] * modulated)
    units = np.linspace(0, 100, count)
    return Beam(1, 6, False, 1000, "HFS", (0, 0, 0), units, gantry_deg, zeros + 30 * modulated, zeros, collimators)


PLANS = {
    "Four fields": [generated_beam(np.full(2, angle), modulated=False) for angle in (0.0, 90.0, 180.0, 270.0)],
    "Arc": [generated_beam(np.linspace(181, 539, 178), modulated=True)],
}
# By an arc's number: the couch's angle, the isocentre's shift, the gantry's turn, and half the field's side.
ARCS = {
    "coplanar, in 20 cm fields": lambda _: (0, 0, 358, 100),
    "at four isocentres, in 20 cm fields": lambda number: (0, 60 * (number // 2) - 90, 358, 100),
    "each at its own couch angle, in 10 cm fields": lambda number: (10 * number - 35, 0, 358, 50),
}


def pelvis(scratch: Path, bundle: str = "ct_guided") -> None:
    """Every image loses its couch, as the synthetic CT does. Dose is judged in the true body, at 2.5 mm."""
    case, ct_path = data_folder() / "cases" / "pelvis_a", planning_ct("pelvis_a", scratch)
    cbct, truth, labels = (read_image(case / f"{name}.nii.gz") for name in ("cbct", "truth", "labels"))
    (outcome,) = convert(case / "cbct.nii.gz", ct=ct_path, bundle=bundle, out=scratch / "out", overwrite=True)
    ct = read_image(ct_path)
    rigid = register_rigid(cbct, ct).cbct_to_ct
    images = {
        "truth": patient_alone(truth),
        "ct_guided": read_image(outcome.folder / "sct.nii.gz"),
        "raw CBCT": patient_alone(cbct),
        "rigid planning CT": sitk.Resample(patient_alone(ct), cbct, rigid, sitk.sitkLinear, -1000),
    }
    lattice = density_grid(images["truth"], [])
    densities = [planned_density(image, [], lattice) for image in images.values()]
    grid = axial_grid(np.array([-210, -150, -70]), np.array([169, 121, 57]), np.full(3, 2.5))
    body = sitk.Cast(sitk.Resample(labels > 0, grid, interpolator=sitk.sitkNearestNeighbor), sitk.sitkFloat32)
    for name, beams in PLANS.items():
        started = time.perf_counter()
        reference, *others = calculate_doses(beams, densities, grid)
        seconds = time.perf_counter() - started
        rates = (gamma_index(reference * body, dose, Criterion(1, 1)).pass_percent for dose in others)
        cells = ", ".join(f"{image} {rate:.2f}%" for image, rate in zip(list(images)[1:], rates, strict=True))
        print(f"{name} (simulated), global 1%/1 mm: {cells}; {seconds / len(images):.1f} s a CT")


def aria(scratch: Path) -> None:
    folder = unpack_dicom("rt", scratch) / "aria"
    doses = {dose.labels[0].plan_uids[0]: dose for dose in map(read_dose, sorted(folder.glob("RD*")))}
    for plan in map(read_plan, files_at(folder, "RTPLAN")):
        theirs = doses[plan.source.uid]
        overrides = overrides_in_use(read_structures(folder, theirs).contours, plan.beams)
        air = sitk.Cast(theirs.image * 0 - 1000, sitk.sitkFloat32)
        density = planned_density(air, overrides, density_grid(air, overrides))
        (ours,) = calculate_doses(plan.beams, [density], theirs.image)
        inner = theirs.image[1:-1, 1:-1, 1:-1]  # The outer voxels lie on the phantom's surface.
        wanted, found = (sitk.GetArrayFromImage(one) for one in (inner, ours[1:-1, 1:-1, 1:-1]))
        high = wanted > wanted.max() / 2
        scale = wanted[high].sum() / found[high].sum()
        rate = gamma_index(inner, ours * float(scale), Criterion(3, 2)).pass_percent
        error = np.abs(scale * found - wanted)[high].mean() / wanted[high].mean()
        kind = f"{len(plan.beams)} beam(s) of {len(plan.beams[0].gantry_deg)} control points"
        print(f"{kind}: scale {scale:.2f}, then {error:.1%} off in the high dose, and {rate:.0f}% pass 3%/2 mm")


def eight_arcs(kind: str, isocentre_mm: np.ndarray) -> list[Beam]:
    """Each has 178 control points, its own collimator angle, and 60 pairs of leaves that move at random."""
    random, beams = np.random.default_rng(0), []
    boundaries_mm = np.r_[-200:-100:10, -100:100:5, 100:201:10].astype(float)
    for number in range(8):
        couch_deg, shift_mm, span_deg, half_mm = ARCS[kind](number)
        gantry_deg, zeros = np.linspace(181, 181 + span_deg, 178)[:: 1 - 2 * (number % 2)], np.zeros(178)
        middle_mm, width_mm = np.sin(ndimage.gaussian_filter(random.normal(0, 6, (2, 178, 60)), (0, 4, 1)))
        leaves_mm = half_mm * (0.6 * middle_mm[:, None] + [[-1], [1]] * (0.25 + 0.2 * width_mm[:, None]))
        jaws_mm = np.broadcast_to([[-half_mm], [half_mm]], (178, 2, 1))
        collimators = (*(Collimator(axis, None, jaws_mm) for axis in "XY"), Collimator("X", boundaries_mm, leaves_mm))
        angles = gantry_deg, zeros + 10 + 20 * number, zeros + couch_deg
        centre_mm = tuple(np.add(isocentre_mm, (0, 0, shift_mm)))
        beams.append(Beam(number, 6, False, 1000, "HFS", centre_mm, np.linspace(0, 100, 178), *angles, collimators))
    return beams


def arcs(scratch: Path) -> None:
    """On `pelvis_a`'s planning CT, with a dose grid of 2.5 mm that holds the body over 30 cm."""
    ct = patient_alone(read_image(planning_ct("pelvis_a", scratch)))
    density = planned_density(ct, [], density_grid(ct, []))
    middle_mm, size = corners_mm(density).mean(axis=0), np.array([169, 113, 120])
    grid = axial_grid(middle_mm - size * 1.25, size, np.full(3, 2.5))
    calculate_doses(PLANS["Four fields"], [density], grid)  # Compiles.
    for kind in ARCS:
        seconds = median_seconds(partial(calculate_doses, eight_arcs(kind, middle_mm), [density], grid))
        print(f"8 modulated arcs, {kind}: {seconds:.1f} s")


def pydosert(_: Path) -> None:
    """Twelve open fields round a water cylinder, on 128x128x64 voxels of 3 mm."""
    import pydosert as peer
    import torch

    y, x = np.ogrid[-64:64, -64:64]
    water = np.broadcast_to(np.hypot(x, y) < 50, (64, 128, 128)).astype(np.float32)
    angles, image = np.arange(12) * 30.0, sitk.GetImageFromArray(water)
    image.SetSpacing((3, 3, 3))
    beams = [replace(generated_beam(np.full(2, a), modulated=False), isocentre_mm=(192, 192, 96)) for a in angles]
    calculate_doses(beams[:1], [image], image)  # Compiles.
    started = time.perf_counter()
    calculate_doses(beams, [image], image)
    ours_s = time.perf_counter() - started

    machine = peer.MachineConfig(preset=str(Path(peer.__file__).parent / "data/machine_presets/varian_10MV.json"))
    sequence = peer.BeamSequence.create(
        angles.tolist(), machine.number_of_leaf_pairs, (400, 400), (96, 192, 192), open_field_size=80, device="cpu"
    )
    started = time.perf_counter()
    grid = {"dose_grid_spacing": (3, 3, 3), "dose_grid_shape": water.shape}
    engine = peer.PencilDepthEngine(machine_config=machine, kernel_size=51, beam_template=sequence, **grid)
    with torch.no_grad():
        engine.compute_dose(sequence, density_image=torch.from_numpy(water)[None], beam_chunk_size=4)
    peer_s = time.perf_counter() - started
    print(f"12 fields: cbct2ct {ours_s:.2f} s, pydosert {peer_s:.1f} s, {peer_s / ours_s:.0f} times as long")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (pelvis, aria, arcs, pydosert)}
    with tempfile.TemporaryDirectory() as temporary:
        for word in sys.argv[1:] or ("pelvis", "aria", "arcs"):
            name, *arguments = word.split("=")
            jobs[name](Path(temporary), *arguments)
