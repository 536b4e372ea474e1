"""The `ct_guided` bundle on the simulated cases: its error, and whether anatomy comes from the CBCT.

CBCT2CT_DATA=FOLDER python benchmarks/guided.py [BUNDLE [CASE ...]]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.grids import like
from cbct2ct.io.images import read_image, write_image
from cbct2ct.registration.alignment import align
from cbct2ct.workflows.convert import convert
from common import data_folder, planning_ct

SPHERES, RADIUS_MM, APART_MM = 20, 12.0, 45.0
BLADDER_RADIUS_MM, BLADDER_SHIFT_MM = 40.0, 40.0


def ball(grid: sitk.Image, centre_mm: tuple[float, ...], radius_mm: float) -> np.ndarray:
    centre, axes = (
        grid.TransformPhysicalPointToContinuousIndex(centre_mm)[::-1],
        np.indices(grid.GetSize()[::-1], sparse=True),
    )
    steps = zip(axes, centre, grid.GetSpacing()[::-1], strict=True)
    return sum(((axis - at) * mm).astype(np.float32) ** 2 for axis, at, mm in steps) <= radius_mm**2


class Day:
    def __init__(self, name: str, bundle: str, scratch: Path) -> None:
        folder, self.bundle, self.scratch = data_folder() / "cases" / name, bundle, scratch
        self.cbct, self.ct = read_image(folder / "cbct.nii.gz"), read_image(planning_ct(name, scratch))
        self.truth, self.labels = (
            sitk.GetArrayFromImage(read_image(folder / f"{n}.nii.gz")) for n in ("truth", "labels")
        )
        self.plain = self.convert(self.cbct, self.ct)

    def convert(self, cbct: sitk.Image, ct: sitk.Image) -> np.ndarray:
        files = self.scratch / "cbct.nii", self.scratch / "ct.nii"
        for image, file in zip((cbct, ct), files, strict=True):
            write_image(image, file)
        (outcome,) = convert(
            files[0],
            ct=files[1],
            bundle=self.bundle,
            out=self.scratch / "out",
            overwrite=True,
            overrides={"extend_mm": 0},
        )
        self.verdict = outcome.verdict
        return sitk.GetArrayFromImage(sitk.Resample(read_image(outcome.folder / "sct.nii.gz"), cbct))

    def errors(self) -> str:
        error, body = self.plain - self.truth, self.labels > 0
        gas = (f"{np.abs(error[self.labels == n]).mean():.0f} HU" if (self.labels == n).any() else "-" for n in (2, 3))
        bias = error[body & (np.abs(self.truth) < 150)].mean()
        return f"MAE {np.abs(error[body]).mean():.1f} HU, soft bias {bias:+.1f} HU, new and gone gas {', '.join(gas)}"

    def soft_places_mm(self, radius_mm: float, count: int) -> list[tuple[float, ...]]:
        soft = ((self.labels == 1) & (np.abs(self.truth) < 150))[:, ::2, ::2]
        soft[[0, -1]] = False
        depth_mm = ndimage.distance_transform_edt(soft, np.multiply(self.cbct.GetSpacing()[::-1], (1, 2, 2)))
        places: list[tuple[float, ...]] = []
        for z, y, x in np.random.default_rng(0).permutation(np.argwhere(depth_mm > radius_mm)).tolist():
            place = self.cbct.TransformIndexToPhysicalPoint((2 * x, 2 * y, z))
            if all(np.linalg.norm(np.subtract(place, other)) > APART_MM for other in places):
                places.append(place)
            if len(places) == count:
                break
        return places

    def inserts(self) -> str:
        """All spheres are in one scan, which is harder on the shading fit than one at a time."""
        places = self.soft_places_mm(RADIUS_MM + 1, SPHERES)
        cbct_to_ct = align(self.cbct, self.ct, deformable=True).cbct_to_ct
        today = [ball(self.cbct, place, RADIUS_MM) for place in places]
        planned = sum(ball(self.ct, cbct_to_ct.TransformPoint(place), RADIUS_MM) for place in places)
        kept = self.convert(self.cbct + like(np.float32(100 * sum(today)), self.cbct), self.ct) - self.plain
        copied = self.convert(self.cbct, self.ct + like(np.float32(250 * planned), self.ct)) - self.plain
        kept, copied = ([change[sphere].mean() / hu for sphere in today] for change, hu in ((kept, 100), (copied, 250)))
        return (
            f"{len(places)} spheres: kept at least {min(kept):.0%} (median {np.median(kept):.0%}), "
            f"copied at most {max(copied):.0%} (median {np.median(copied):.0%})"
        )

    def shifts(self) -> str:
        """A bladder-sized ball of the CBCT takes the tissue from 40 mm away. How much of the change shows?"""
        shares, values = [], sitk.GetArrayFromImage(self.cbct)
        x, y, z = self.cbct.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in self.cbct.GetSize()])
        for centre, axis, sign in ((x, y - 25, z + 35), 2, 1), ((x, y - 10, z), 1, -1), ((x, y + 10, z + 20), 1, 1):
            region = ball(self.cbct, centre, BLADDER_RADIUS_MM)
            steps = sign * round(BLADDER_SHIFT_MM / self.cbct.GetSpacing()[2 - axis])
            moved, truth = (np.where(region, np.roll(each, steps, axis), each) for each in (values, self.truth))
            soft = region & (np.abs(truth) < 150) & (np.abs(self.truth) < 150)
            wanted, found = (
                (truth - self.truth)[soft],
                (self.convert(like(moved, self.cbct), self.ct) - self.plain)[soft],
            )
            shares.append(f"{wanted @ found / (wanted @ wanted):.0%}")
        return f"40 mm shifts: {', '.join(shares)} of the soft-tissue change followed"


def main(bundle: str = "ct_guided", *names: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        for name in names or ("pelvis_a", "pelvis_b", "head_a"):
            day = Day(name, bundle, Path(temporary))
            print(f"{name} (simulated): {day.verdict}, {day.errors()}", flush=True)
            if name.startswith("pelvis"):
                print(f"  {day.inserts()}\n  {day.shifts()}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
