"""Targets that move against the bones, on small analytic scans."""

import numpy as np
import pytest
import SimpleITK as sitk

import rt_files as rt
from cbct2ct.core.grids import applied, matrix_of, moved, voxels_mm
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.dose.motion import Motion, _leaders, follow_targets
from cbct2ct.dose.regions import coarse_region
from cbct2ct.dose.resampling import axial_dose, dose_at
from structure_files import ellipse

RIGID = sitk.Euler3DTransform((0, 0, 0), 0.03, -0.02, 0.05, (12, -30, 200))
SEEDS = np.array([[-8, -5, 6], [9, 2, 0], [-2, 8, -8]])


def ball(name, radius_mm, centre=(0, 0, 0), kind="", number=1):
    heights = np.arange(1 - radius_mm, radius_mm, 2.0)
    drawn = [ellipse(centre[2] + z, np.sqrt(radius_mm**2 - z**2), centre=centre[:2], points=24) for z in heights]
    return Structure(name, number, kind, None, None, tuple(drawn))


def scan(shift_mm=(0, 0, 0), *, gland_hu=0, seeds=False, gas=False):
    """In the CT's frame. A bone lies right beside the target, and never moves."""

    def hu(x, y, z):
        def inside(centre, radius_mm):
            return np.clip(
                (radius_mm - np.linalg.norm([x - centre[0], y - centre[1], z - centre[2]], axis=0)) / 2 + 0.5, 0, 1
            )

        metal = sum(2500 * inside(seed + shift_mm, 1.8) for seed in SEEDS[: 3 * seeds])
        return (
            gland_hu * inside(shift_mm, 16)
            + metal
            + 900 * inside((0, -36, 0), 14)
            - 1000 * gas * inside((0, 32, 0), 10)
        )

    return rt.dose_image(hu, size=(56, 56, 46), spacing=(2.0, 2.0, 2.0))


def followed(structures, ct, today, to_ct=RIGID):
    noise = np.random.default_rng(0).normal(0, 12, today.GetSize()[::-1])
    shaded = today * 0.8 + rt.dose_image(lambda x, y, z: 2 * x - 200 + noise, size=today.GetSize(), spacing=(2.0,) * 3)
    cbct, hu = (moved(image, np.linalg.inv(matrix_of(RIGID))) for image in (shaded, today))
    return follow_targets(structures, ct, Motion(RIGID, to_ct), scan=cbct, hu=hu, seen=hu > -np.inf), hu > -np.inf


@pytest.mark.parametrize(("shown", "shift_mm"), [({"seeds": True}, (3.3, 4.1, -6)), ({"gland_hu": 60}, (-5.2, 3, 5.4))])
def test_a_target_is_found_by_its_seeds_or_its_tissue_whatever_bone_gas_and_shading_do(shown, shift_mm):
    ctv, ptv = ball("CTV", 16), ball("PTV", 22, number=2)
    motion, seen = followed([ptv, ctv], scan(**shown), scan(shift_mm, **shown, gas=True))
    assert motion.targets[1].fit.shift_mm == pytest.approx(shift_mm, abs=0.5) and not motion.lost_targets(seen)
    assert motion.targets[1].fit.markers == 3 * ("seeds" in shown) and motion.targets[2].has_ctv
    today_mm = RIGID.GetInverse().TransformPoint(shift_mm)
    assert motion.carrier(ptv).TransformPoint(today_mm) == pytest.approx((0, 0, 0), abs=0.5)


@pytest.mark.parametrize(
    ("planned", "today"),
    [({}, {}), ({"gland_hu": 60}, {}), ({"seeds": True}, {"seeds": True, "shift_mm": (0, 10, 34)})],
)
def test_a_fit_without_detail_or_out_of_reach_is_not_trusted(planned, today):
    motion, seen = followed([ball("CTV", 16)], scan(**planned), scan(**today))
    assert motion.lost_targets(seen) == 1 and motion.targets[1].fit.shift_mm == pytest.approx(0, abs=1e-6)


def bent(function):
    grid = rt.dose_image(lambda *_: 0, size=(41,) * 3, spacing=(5.0,) * 3)
    shifts = sitk.GetImageFromArray(function(voxels_mm(grid)).astype(float), isVector=True)
    shifts.CopyInformation(grid)
    return sitk.CompositeTransform([sitk.DisplacementFieldTransform(shifts), RIGID])


def test_the_tissue_beside_a_target_follows_it_and_the_way_back_undoes_the_deformation():
    shift_mm, to_ct = np.array([0, 5.0, 6]), bent(lambda at: 3 * np.sin(at[..., ::-1] / 25))
    motion, _ = followed([ball("CTV", 16)], scan(seeds=True), scan(shift_mm, seeds=True), to_ct)
    grid = rt.dose_image(lambda *_: 0, size=(21,) * 3, spacing=(4.0,) * 3)
    points_mm, today_mm = voxels_mm(grid).reshape(-1, 3), motion.places_today_mm(grid).reshape(-1, 3)
    moves_mm, radii_mm = applied(matrix_of(RIGID), today_mm) - points_mm, np.linalg.norm(points_mm, axis=1)
    assert np.abs(moves_mm[radii_mm < 16] - shift_mm).max() < 0.5
    assert moves_mm[(radii_mm > 22) & (radii_mm < 25)].mean(axis=0) == pytest.approx(shift_mm, abs=2)
    back_mm = np.array([motion.to_ct.TransformPoint(at) for at in today_mm.tolist()])
    errors_mm = np.linalg.norm(back_mm - points_mm, axis=1)[radii_mm > 24]
    assert errors_mm.mean() < 0.15 and errors_mm.max() < 1


@pytest.mark.parametrize(("size_mm", "is_still"), [(0.4, True), (2, False)])
def test_small_shifts_are_noise_only_in_a_patient_who_has_not_changed(size_mm, is_still):
    def shifts(at):
        return size_mm * np.sin(at[..., ::-1] / 9) + 6 * (np.linalg.norm(at - (30, 30, 0), axis=-1, keepdims=True) < 14)

    motion, _ = followed([], scan(), scan(), to_ct := bent(shifts))
    calm, changed = (RIGID.GetInverse().TransformPoint(at) for at in ((-20, 10, 10), (30, 30, 0)))
    assert motion.to_ct.TransformPoint(calm) == pytest.approx((RIGID if is_still else to_ct).TransformPoint(calm))
    assert motion.to_ct.TransformPoint(changed) == pytest.approx(to_ct.TransformPoint(changed), abs=0.3)
    for off_mm in 0.3, 0.7:
        to_plan = sitk.CompositeTransform([sitk.TranslationTransform(3, (off_mm, 0, 0)), RIGID])
        assert (motion.settled_on(to_plan, (0, 0, 0)).rigid is to_plan) == (is_still and off_mm < 0.5)


def test_targets_are_grouped_by_where_they_lie():
    far = (120, 0, 0)
    drawn = [
        ("PTV_high", 26),
        ("Prostate", 20, (0, 0, 0), "CTV"),
        ("GTV", 6, (5, 0, 0)),
        ("PTV_low", 60),
        ("PTV2", 12, far),
        ("GTV2", 8, far),
    ]
    found = _leaders({one: coarse_region(one) for one in (ball(*each) for each in drawn)})
    assert {one.name: (leader.name, has_ctv) for one, (leader, has_ctv) in found.items()} == {
        "PTV_high": ("Prostate", True),
        "Prostate": ("Prostate", False),
        "GTV": ("Prostate", False),
        "PTV_low": ("PTV_low", False),  # Its own CTV was not drawn.
        "PTV2": ("GTV2", False),
        "GTV2": ("GTV2", False),
    }


@pytest.mark.parametrize("seed", range(4))
def test_a_turned_dose_keeps_its_values_on_an_axial_grid(seed):
    def gy(x, y, z):
        return 50 * np.exp(-((x - 5) ** 2 + 2 * y**2 + (z + 3) ** 2) / 400)

    matrix = matrix_of(
        sitk.Euler3DTransform((0, 0, 0), *np.random.default_rng(seed).uniform(-0.06, 0.06, 3), (9, 8, 7))
    )
    axial = axial_dose(moved(rt.dose_image(gy, size=(45, 41, 31)), matrix))
    expected = gy(*np.moveaxis(applied(np.linalg.inv(matrix), voxels_mm(axial)), -1, 0))
    assert axial.GetDirection() == tuple(np.eye(3).ravel())
    assert np.abs(sitk.GetArrayViewFromImage(axial) - expected).max() < 1
    assert dose_at(rt.dose_image(lambda *_: 7), np.float32([[40, 0, 0], [50, 0, 0]])) == pytest.approx([7, 0], abs=1e-3)
