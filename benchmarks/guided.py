"""The `ct_guided` bundle: its error and its doubt on the simulated cases, and whether anatomy comes from the CBCT.

CBCT2CT_DATA=FOLDER python benchmarks/guided.py [BUNDLE [CASE ...]]

Each case's planning CT also gets spheres before a scan by our own simulator. The real `abdomen` gets them afterwards.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import cbct2ct
from cbct2ct.cases.find import find_cases
from cbct2ct.core.grids import like
from cbct2ct.core.units import FROM_CBCT
from cbct2ct.io.images import read_image
from cbct2ct.registration.alignment import align
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.scanner import Scanner
from common import data_folder, planning_ct, unpack_dicom

CASES = ("pelvis_a", "pelvis_b", "head_a", "abdomen_a", "thorax_a", "abdomen")
REGIONS = {"new gas": 2, "gas that has gone": 3, "beside moving gas": 4, "new mass": 5}
SPHERES, RADIUS_MM, APART_MM, TODAY_HU, PLANNED_HU, WRONG_HU = 12, 12.0, 45.0, 100, 250, 100
ORGAN_MM, HIP_MM, METAL_HU = 40.0, 22.0, 3071

Point = tuple[float, ...]


def ball(grid: sitk.Image, centre_mm: Point, radius_mm: float = RADIUS_MM) -> np.ndarray:
    centre = grid.TransformPhysicalPointToContinuousIndex(centre_mm)[::-1]
    steps = zip(np.indices(grid.GetSize()[::-1], sparse=True), centre, grid.GetSpacing()[::-1], strict=True)
    return sum(((axis - at) * mm).astype(np.float32) ** 2 for axis, at, mm in steps) <= radius_mm**2


def with_balls(image: sitk.Image, places: list[Point], plus_hu: float) -> sitk.Image:
    added = np.float32(plus_hu) * np.any([ball(image, place) for place in places], axis=0)
    return sitk.Cast(image, sitk.sitkFloat32) + like(added, image)


class Day:
    """A pair of scans, and its plain result on the CBCT's grid."""

    def __init__(self, cbct: sitk.Image, ct: sitk.Image, bundle: str | Path) -> None:
        self.cbct, self.ct, self.bundle = cbct, ct, bundle
        self.result = cbct2ct.convert_image(cbct, ct, bundle=bundle, overrides={"extend_mm": 0})
        self.plain = self.on_cbct(self.result.image)

    def on_cbct(self, image: sitk.Image) -> np.ndarray:
        resampled = sitk.Resample(image, self.cbct, sitk.Transform(), sitk.sitkNearestNeighbor, 0, sitk.sitkFloat32)
        return sitk.GetArrayFromImage(resampled)

    def errors(self, truth: sitk.Image, labels: sitk.Image) -> str:
        error, kinds = np.abs(self.plain - self.on_cbct(truth)), self.on_cbct(labels)
        regions = {"body": kinds > 0} | {name: kinds == label for name, label in REGIONS.items()}
        marked, wrong = self.on_cbct(self.result.doubt) > 0, regions["body"] & (error > WRONG_HU)
        maes = ", ".join(f"{name} {error[region].mean():.1f}" for name, region in regions.items() if region.any())
        return (
            f"MAE in HU: {maes}\n  doubt marks {marked[wrong].mean():.0%} of the voxels over {WRONG_HU} HU wrong, "
            f"and {marked[regions['body']].mean():.1%} of the body"
        )

    def soft_places_mm(self) -> list[Point]:
        soft = ((self.on_cbct(self.result.source) == FROM_CBCT) & (np.abs(self.plain) < 150))[:, ::2, ::2]
        soft[[0, -1]] = False
        depth_mm = ndimage.distance_transform_edt(soft, np.multiply(self.cbct.GetSpacing()[::-1], (1, 2, 2)))
        places: list[Point] = []
        for z, y, x in np.random.default_rng(0).permutation(np.argwhere(depth_mm > RADIUS_MM + 1)).tolist():
            place = self.cbct.TransformIndexToPhysicalPoint((2 * x, 2 * y, z))
            if all(np.linalg.norm(np.subtract(place, other)) > APART_MM for other in places):
                places.append(place)
            if len(places) == SPHERES:
                break
        return places

    def shown(self, cbct: sitk.Image, ct: sitk.Image, places: list[Point], true_hu: np.ndarray | float) -> str:
        """How much of each sphere's true contrast the result gains, when these scans take the plain ones' places."""
        change = Day(cbct, ct, self.bundle).plain - self.plain
        true_hu = np.broadcast_to(true_hu, change.shape)
        shares = [change[sphere].mean() / true_hu[sphere].mean() for sphere in (ball(cbct, at) for at in places)]
        return f"median {np.median(shares):.0%}, of {' '.join(f'{share:.0%}' for share in sorted(shares))}"

    def in_cbct_alone(self) -> str:
        places = self.soft_places_mm()
        return "added to the CBCT, kept: " + self.shown(
            with_balls(self.cbct, places, TODAY_HU), self.ct, places, TODAY_HU
        )

    def in_ct_alone(self) -> str:
        places, cbct_to_ct = self.soft_places_mm(), align(self.cbct, self.ct, deformable=True).cbct_to_ct
        ct = with_balls(self.ct, [cbct_to_ct.TransformPoint(place) for place in places], PLANNED_HU)
        return "in the planning CT alone, copied: " + self.shown(self.cbct, ct, places, PLANNED_HU)

    def with_moved_organ(self, truth: sitk.Image) -> str:
        """A bladder-sized ball of the CBCT takes the tissue from beside it. How much of the change shows?"""
        shares, scanned, before = [], self.on_cbct(self.cbct), self.on_cbct(truth)
        x, y, z = self.cbct.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in self.cbct.GetSize()])
        for centre, axis, sign in ((x, y - 25, z + 35), 2, 1), ((x, y - 10, z), 1, -1), ((x, y + 10, z + 20), 1, 1):
            organ, steps = ball(self.cbct, centre, ORGAN_MM), sign * round(ORGAN_MM / self.cbct.GetSpacing()[2 - axis])
            moved, after = (np.where(organ, np.roll(each, steps, axis), each) for each in (scanned, before))
            soft = organ & (np.abs(after) < 150) & (np.abs(before) < 150)
            wanted, found = after - before, Day(like(moved, self.cbct), self.ct, self.bundle).plain - self.plain
            shares.append(f"{wanted[soft] @ found[soft] / (wanted[soft] @ wanted[soft]):.0%}")
        return f"an organ moved by {ORGAN_MM:.0f} mm, followed: {', '.join(shares)}"


def with_metal_hips(ct: sitk.Image, day: Day) -> str:
    """Both of the `day`'s femoral heads become metal, in the planning CT and in a scan by our own simulator."""
    bone = np.argwhere(day.plain > 300)
    across = bone[:, 2] - np.median(bone[:, 2])
    sides = (np.median(bone[across * sign > 0.6 * np.abs(across).max()], axis=0)[::-1] for sign in (-1, 1))
    cbct_to_ct = align(day.cbct, ct, deformable=False).cbct_to_ct
    heads = [cbct_to_ct.TransformPoint(day.cbct.TransformContinuousIndexToPhysicalPoint(at.tolist())) for at in sides]
    metal = np.any([ball(ct, head, HIP_MM) for head in heads], axis=0)
    ct = like(np.where(metal, np.float32(METAL_HU), sitk.GetArrayViewFromImage(ct)), ct)
    middle, reach = ct.TransformPhysicalPointToIndex(heads[0])[2], round(70 / ct.GetSpacing()[2])
    scanner = Scanner(field_radius_mm=225, orbit="half fan", metal=3, hardening=0.3, scatter=0.08, noise_hu=25)
    pair = simulate_pair(ct[:, :, max(middle - reach, 0) : middle + reach], 0, motion_mm=3, scanner=scanner)
    result, truth = Day(pair.cbct, ct, day.bundle), sitk.GetArrayFromImage(pair.ct)
    soft = (
        ndimage.binary_erosion(np.abs(truth) < 150, np.ones((1, 5, 5))) & (truth > 3000).any(axis=(1, 2))[:, None, None]
    )
    before, after = (np.abs(each - truth)[soft] for each in (result.on_cbct(pair.cbct), result.plain))
    metal_hu = np.median(result.plain[truth > 3000])
    wrong_cc = (after > 2 * WRONG_HU).sum() * np.prod(pair.ct.GetSpacing()) / 1000
    return (
        f"two metal hips: {result.result.verdict}, soft tissue in their slices from {before.mean():.0f} to "
        f"{after.mean():.1f} HU, {wrong_cc:.1f} cc over 200 HU off, metal at {metal_hu:.0f} HU"
    )


def before_the_scan(ct: sitk.Image, bundle: str | Path, seed: int, scanner: Scanner | None = None) -> str:
    """The same day and scanner twice: without spheres in the patient, and with them."""
    options = {"length_mm": 120, "motion_mm": 3, "scanner": scanner}
    plain = simulate_pair(ct, seed, **options)
    day = Day(plain.cbct, ct, bundle)
    places = day.soft_places_mm()
    changed = simulate_pair(with_balls(ct, [*map(plain.cbct_to_ct.TransformPoint, places)], TODAY_HU), seed, **options)
    true_hu = sitk.GetArrayFromImage(changed.ct - plain.ct)
    return "put in before a simulated scan, shown: " + day.shown(changed.cbct, ct, places, true_hu)


def main(bundle: str = "ct_guided", *names: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or CASES:
            if name == "abdomen":
                (case,) = find_cases(unpack_dicom(name, Path(scratch)), need_ct=True)
                day = Day(read_image(case.cbct), read_image(case.ct), bundle)
                print(f"{name} (real): {day.result.verdict}\n  {day.in_cbct_alone()}\n  {day.in_ct_alone()}")
                continue
            files = (data_folder() / "cases" / name / f"{each}.nii.gz" for each in ("cbct", "truth", "labels"))
            (cbct, truth, labels), ct = map(read_image, files), read_image(planning_ct(name, Path(scratch)))
            day = Day(cbct, ct, bundle)
            print(f"{name} (simulated): {day.result.verdict}\n  {day.errors(truth, labels)}", flush=True)
            print(f"  {before_the_scan(ct, bundle, CASES.index(name))}\n  {day.in_ct_alone()}", flush=True)
            if name == "pelvis_a":
                print(f"  {day.with_moved_organ(truth)}\n  {with_metal_hips(ct, day)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
