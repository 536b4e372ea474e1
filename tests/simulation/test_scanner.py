"""Each fault alone, on a cylinder of water, against what physics says of it."""

import numpy as np
import pytest

from cbct2ct.simulation.changes import Painter
from cbct2ct.simulation.motion import Motion, breathing, passing_gas, stirring_bowel
from cbct2ct.simulation.projections import project, reconstruct
from cbct2ct.simulation.scanner import Scanner

PIXEL_MM = 2.0
Y, X = (np.indices((181, 181)) - 90) * PIXEL_MM
RADIUS = np.hypot(Y, X)
ORBITS = ["half fan", "full fan", "short scan"]


def disc(radius_mm, y=0, x=0):
    return np.clip((radius_mm - np.hypot(Y - y, X - x)) / PIXEL_MM + 0.5, 0, 1).astype(np.float32)


WATER = disc(140)


def error_hu(section, motions=(), seed=0, **faults):
    scanner = Scanner(**{"field_radius_mm": 175} | faults)
    cbct = scanner.scan(section[None], np.random.default_rng(seed), pixel_mm=PIXEL_MM, motions=motions)
    return 1000 * (cbct[0] - section)


def cupping(error):
    return error[(RADIUS > 115) & (RADIUS < 130)].mean() - error[RADIUS < 30].mean()


@pytest.mark.parametrize("seed", range(8))
def test_a_disc_projects_to_its_chords_and_comes_back_in_its_place(seed):
    rng = np.random.default_rng(seed)
    (y, x), axis = rng.uniform(-90, 90, 2), tuple(rng.uniform(60, 120, 2))
    section, angles = disc(40, y, x)[None, :170], rng.uniform(0, 7) + np.arange(150) * np.pi / 150
    sinogram = project(section, axis, angles, np.zeros((1, 150, 321), np.float32))
    centres = (x / PIXEL_MM + 90 - axis[1]) * np.cos(angles) + (y / PIXEL_MM + 90 - axis[0]) * np.sin(angles)
    offsets = np.arange(-160, 161) - centres[:, None]
    chords = 2 * np.sqrt(np.maximum(20**2 - offsets**2, 0))
    assert np.abs(sinogram[0] - chords)[np.abs(np.abs(offsets) - 20) > 2.5].max() < 0.5
    again = reconstruct(sinogram, axis, angles, np.ones((170, 181), bool), cut_off=2)
    assert np.abs(again - section)[0, np.abs(np.hypot(Y - y, X - x) - 40)[:170] > 6].max() < 0.05


@pytest.mark.parametrize("orbit", ORBITS)
def test_a_flawless_scanner_gives_the_patient_back(orbit):
    assert np.abs(error_hu(WATER + disc(20, 30, -60), orbit=orbit, start_deg=33)).max() < 0.5


@pytest.mark.parametrize("orbit", ORBITS)
def test_scatter_cups_and_fills_gas_until_it_is_corrected(orbit):
    assert cupping(error_hu(WATER, orbit=orbit, scatter=0.05)) > 50
    assert error_hu(WATER - disc(15), orbit=orbit, scatter=0.05)[RADIUS < 8].mean() > 100
    assert abs(cupping(error_hu(WATER, orbit=orbit, scatter=0.05, scatter_correction=1))) < 1


def test_a_bow_tie_lessens_the_cupping():
    assert cupping(error_hu(WATER, scatter=0.05, bow_tie=2)) < 0.8 * cupping(error_hu(WATER, scatter=0.05))


def test_the_beam_hardens_in_water_and_between_metal():
    assert 20 < cupping(error_hu(WATER, water_correction=0)) < 150
    error = error_hu(WATER + 3 * (disc(15, 0, -80) + disc(15, 0, 80)), hardening=0.3, metal=3)
    assert error[90, 80:100].mean() < error[60, 80:100].mean() - 10


@pytest.mark.parametrize("noise_hu", [10, 40])
def test_noise_is_of_about_the_size_asked_for_and_strongest_in_the_middle(noise_hu):
    error = error_hu(WATER, noise_hu=noise_hu, orbit="short scan", cut_off=2)
    assert 0.5 * noise_hu < error[RADIUS < 40].std() < 2 * noise_hu
    assert error[(RADIUS > 120) & (RADIUS < 135)].std() < 0.8 * error[RADIUS < 40].std()


def test_faulty_cells_draw_whole_rings():
    error = error_hu(WATER, rings=0.02)[RADIUS < 100]
    assert error.std() > 3 and np.corrcoef(error, error_hu(WATER, rings=0.02).T[RADIUS < 100])[0, 1] > 0.95


def test_lag_shades_an_oval_body_and_not_a_round_one():
    oval = (np.hypot(Y / 90, X / 165) < 1).astype(np.float32)
    assert error_hu(WATER, lag=0.02)[RADIUS < 80].std() < 1 < error_hu(oval, lag=0.02)[RADIUS < 80].std() / 2


def test_a_narrow_field_has_a_bright_rim_and_nothing_beyond():
    error = error_hu(WATER, field_radius_mm=100, extension_mm=15)
    assert error[(RADIUS > 94) & (RADIUS < 100)].mean() > error[RADIUS < 30].mean() + 200
    assert (error[(RADIUS > 100) & (RADIUS < 135)] == -1000).all()


def test_a_saturated_panel_dims_the_skin():
    assert error_hu(WATER, saturation=0.8)[(RADIUS > 136) & (RADIUS < 139)].mean() < -100


def test_a_change_halfway_streaks_a_short_scan_but_not_one_that_sees_each_line_before_and_after():
    slices, box = WATER[None].copy(), np.s_[0:, 70:111, 90:131]
    motion = Motion.through([slices[box].copy(), (slices - disc(15, 0, 40))[box]], np.repeat([0, 1], 180), slices, box)
    assert slices[0, 90, 110] == 0.5
    beside = (np.hypot(Y, X - 40) > 20) & (np.hypot(Y, X - 40) < 50)
    streaks = {orbit: error_hu(slices[0], [motion], orbit=orbit)[beside].std() for orbit in ORBITS}
    assert streaks["full fan"] < 2 and min(streaks["short scan"], streaks["half fan"]) > 30


@pytest.mark.parametrize("move", [passing_gas, stirring_bowel, breathing])
@pytest.mark.parametrize("seed", range(4))
def test_the_truth_of_a_motion_is_its_mean_over_the_scan(move, seed):
    slices = np.stack([WATER - disc(12, -30, 20)] * 3)
    motion = move(Painter(slices, np.random.default_rng(seed), PIXEL_MM))
    shares = motion.shares(360)
    assert np.allclose(shares.sum(axis=0), 1) and np.abs(motion.departures).max() > 0.01
    assert np.abs(np.tensordot(shares.mean(axis=1), motion.departures, 1)).max() < 1e-4
    assert (slices[motion.box] + motion.departures).min() > -1e-5


def test_a_patch_is_imaged_as_in_the_whole_slice():
    scanner, patch = Scanner.draw(np.random.default_rng(3), field_radius_mm=130, severity=1), (X > 20) & (Y < -10)
    whole, part = (
        scanner.scan(WATER[None], np.random.default_rng(1), pixel_mm=PIXEL_MM, where=where)[0]
        for where in (None, patch)
    )
    assert np.allclose(whole * patch, part, atol=1e-4)


def test_random_scanners_vary_in_orbit_calibration_and_noise():
    rng = np.random.default_rng(0)
    scanners = [Scanner.draw(rng, field_radius_mm=radius_mm) for radius_mm in [130, 220] * 15]
    middles = np.array([one.scan(WATER[None], rng, pixel_mm=PIXEL_MM)[0, 70:110, 70:110] for one in scanners])
    levels, noises = middles.mean(axis=(1, 2)), np.diff(middles).std(axis=(1, 2))
    assert {one.orbit for one in scanners} == set(ORBITS) and "half fan" not in {one.orbit for one in scanners[::2]}
    assert 0.2 < levels.min() < 0.8 < 0.95 < levels.max() and noises.max() > 3 * noises.min() > 0
