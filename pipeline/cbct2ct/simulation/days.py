"""A patch of a simulated treatment day, for a network that is guided by the planning CT.

Arrays are three neighbouring slices of attenuation, and `NO_DATA` marks what a scan lacks.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage
from torch.nn import functional

from cbct2ct.core.morphology import dilate
from cbct2ct.core.units import NO_DATA
from cbct2ct.masks.surroundings import SHELL_REACH_MM
from cbct2ct.planning_ct.shading import shading_gain
from cbct2ct.simulation import scatter
from cbct2ct.simulation.changes import Painter
from cbct2ct.simulation.scanner import RandomScanner

# How many of each change a patch has, on average: in both scans, today only, and on the planning day only.
_BOTH = {Painter.denser_or_lighter: 0.2, Painter.gas: 0.2, Painter.lung: 0.05, Painter.metal: 0.2, Painter.shell: 0.06}
_EITHER = {Painter.organ: 0.2, Painter.moved: 0.2, Painter.gas: 0.45, Painter.bolus: 0.08, Painter.shell: 0.03}
_TODAY = _EITHER | {Painter.denser_or_lighter: 0.5, Painter.metal: 0.08, Painter.contrast_agent: 0.05}
_PLANNED = _EITHER | {Painter.denser_or_lighter: 0.15, Painter.metal: 0.04, Painter.contrast_agent: 0.6}
_CHANGED_ATTENUATION = 0.03
_DEPTH_SLICES, _WARP_MARGIN_PIXELS = 3, 10


@dataclass(frozen=True)
class SimulatedDay:
    """A patch of both scans, and the CT that the day would have given."""

    cbct: np.ndarray  # Without its slow shading.
    guide: np.ndarray  # The planning CT, as registration leaves it.
    truth: np.ndarray
    changed: np.ndarray  # Where the anatomy differs between the days, in the middle slice.


def simulate_day(
    ct: np.ndarray, centre: np.ndarray, rng: Generator, *, side: int, pixel_mm: float, ceiling: float
) -> SimulatedDay:
    """A patch of `side` pixels about the voxel `centre` of a planning CT, resized, turned and mirrored at random."""
    angle = rng.uniform(-0.25, 0.25) if rng.random() < 0.8 else rng.uniform(0, 2 * np.pi)
    to_ct = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [1, rng.choice([-1, 1])]
    to_ct *= np.exp(rng.uniform(-0.25, 0.2))
    today, planned = _both_days(ct, centre, to_ct, rng, side, pixel_mm)
    before = today[1].copy(), planned[1].copy()
    busy = rng.choice([0.3, 1.0, 1.7])
    for slices, rates in (today, _TODAY), (planned, _PLANNED):
        _paint(slices, {change: busy * rate for change, rate in rates.items()}, rng, pixel_mm)
    changed = np.abs(today[1] - before[0]) + np.abs(planned[1] - before[1]) > _CHANGED_ATTENUATION
    today, planned = np.clip(today, 0, ceiling), np.clip(planned, 0, ceiling)

    cbct = _scan(today, ct[centre[0]], centre[1:], to_ct, rng, pixel_mm)
    _leave_out_parts(planned, rng)
    if rng.random() < 0.04:
        cbct[rng.choice([0, 2])] = NO_DATA
    gain = shading_gain(torch.from_numpy(cbct), torch.from_numpy(planned), (3.0, pixel_mm, pixel_mm), fit_rim=False)
    return SimulatedDay(np.where(cbct < 0, cbct, np.minimum(cbct / gain.numpy(), ceiling)), planned, today, changed)


def _paint(slices: np.ndarray, rates: dict, rng: Generator, pixel_mm: float) -> None:
    painter = Painter(slices, rng, pixel_mm)
    for change, rate in rates.items():
        for _ in range(rng.poisson(rate)):
            change(painter)


def _both_days(
    ct: np.ndarray, centre: np.ndarray, to_ct: np.ndarray, rng: Generator, side: int, pixel_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """The same anatomy twice, apart by the error that a registration leaves."""
    half = int(side / 2 * np.abs(to_ct).sum(1).max()) + _WARP_MARGIN_PIXELS
    block = np.zeros((2 * _DEPTH_SLICES + 1, 2 * half + 1, 2 * half + 1), np.float32)
    (top, left), slices = centre[1:] - half, np.arange(-_DEPTH_SLICES, _DEPTH_SLICES + 1) + centre[0]
    part = ct[np.clip(slices, 0, len(ct) - 1), max(top, 0) : top + len(block[0]), max(left, 0) : left + len(block[0])]
    block[:, max(-top, 0) :, max(-left, 0) :][:, : part.shape[1], : part.shape[2]] = part
    _paint(block, _BOTH, rng, pixel_mm)

    steps = torch.arange(side) - (side - 1) / 2
    in_plane = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1) @ torch.tensor(to_ct.T / half).float()
    grid = torch.empty(2, 3, side, side, 3)
    grid[..., :2] = in_plane.flip(-1)
    across = (np.arange(-1, 2) * rng.uniform(0.4, 1.2) + rng.uniform(-0.5, 0.5)) / _DEPTH_SLICES
    grid[..., 2] = torch.tensor(across)[:, None, None]
    source = torch.from_numpy(block)[None, None]

    def sample(points: torch.Tensor) -> torch.Tensor:
        return functional.grid_sample(source, points[None], padding_mode="border", align_corners=True)[0, 0]

    today = sample(grid[0])
    error_mm = _registration_error_mm(today[1], rng, pixel_mm)
    planned = sample(grid[1] + error_mm * torch.tensor([1 / (half * pixel_mm)] * 2 + [1 / (3.0 * _DEPTH_SLICES)]))
    # Patients and CT scanners differ in their soft tissue and bone, so these have to be read from the planning CT.
    both, offset, bone = torch.stack([today, planned]).numpy(), rng.normal(0, 0.012), rng.uniform(-0.15, 0.25)
    both += np.float32(offset) * np.minimum(both, 1) + np.float32(bone) * np.maximum(both - 1.1, 0)
    return both[0], both[1]


def _registration_error_mm(section: torch.Tensor, rng: Generator, pixel_mm: float) -> torch.Tensor:
    """Smooth, and mostly small at bone and skin, which a registration can see."""
    cells = max(round(len(section) * pixel_mm / 8), 2)
    nodes = max(round(len(section) * pixel_mm / rng.uniform(15, 50)), 2)
    noise = torch.from_numpy(rng.standard_normal((1, 3, nodes, nodes), np.float32))
    size_mm = rng.uniform(0.4, 1.5) if rng.random() < 0.7 else rng.uniform(1.5, 6)
    error_mm = size_mm * functional.interpolate(noise, (cells, cells), mode="bicubic")
    if rng.random() < 0.85:
        edges = functional.adaptive_max_pool2d(((section - 0.9).abs() > 0.4).float()[None, None], cells)
        error_mm *= 1 - (1 - min(rng.uniform(0.1, 0.45) / size_mm, 1)) * edges
    return functional.interpolate(error_mm, section.shape, mode="bilinear")[0].permute(1, 2, 0)


def _scan(
    today: np.ndarray, section: np.ndarray, centre: np.ndarray, to_ct: np.ndarray, rng: Generator, pixel_mm: float
) -> np.ndarray:
    isocentre = np.array(section.shape) / 2 + rng.normal(0, 20 / pixel_mm, 2)
    cells = np.stack(np.meshgrid(scatter.AXIS_MM, scatter.AXIS_MM, indexing="ij")) / pixel_mm
    places = np.einsum("ij,jyx->iyx", to_ct, cells) + isocentre[:, None, None]
    coarse = ndimage.map_coordinates(section, places, order=0)
    place_mm = np.linalg.solve(to_ct, centre - isocentre) * pixel_mm
    steps_mm = (np.arange(today.shape[1]) - (today.shape[1] - 1) / 2) * pixel_mm
    cuts = rng.random() < 0.25
    radius_mm = max(np.hypot(*place_mm) + rng.uniform(0, 60), 60) if cuts else rng.uniform(200, 260)
    scanner = RandomScanner(rng, field_radius_mm=radius_mm, rough=rng.random() < 0.35)
    y_mm, x_mm = ((steps_mm + mm).astype(np.float32) for mm in place_mm)
    veiled = rng.random() < 0.35
    seen = (today + _veil(today, rng) if veiled else today) + _blotches(today[1], rng, pixel_mm)
    cbct, fov_mask = scanner.image(seen, y_mm, x_mm, coarse=np.minimum(coarse, 3), pixel_mm=pixel_mm)
    # On the couch's side, the mask ends close to the skin.
    reach_mm = rng.uniform(2, 6) if rng.random() < (0.6 if veiled else 0.15) else SHELL_REACH_MM
    near = dilate(today > 0.5, reach_mm, [pixel_mm] * 3) | (today > 0.1)
    return np.where(fov_mask, cbct * near, NO_DATA).astype(np.float32)


def _veil(today: np.ndarray, rng: Generator) -> np.ndarray:
    """The scatter that fills gas deep in a large body, and the gap between the skin and the couch."""
    level = np.linspace(rng.uniform(0, 0.36), rng.uniform(0, 0.36), today.shape[1], dtype=np.float32)
    return (level if rng.random() < 0.5 else level[:, None]) * np.clip(1 - today / 0.85, 0, 1)


def _blotches(section: np.ndarray, rng: Generator, pixel_mm: float) -> np.ndarray:
    """Scatter's light and dark patches and bands, often beside bone or gas. Unlike organs, they have no edge."""
    x_mm = np.arange(len(section), dtype=np.float32) * np.float32(pixel_mm)
    y_mm = x_mm[:, None]
    total, beside = np.zeros_like(section), np.argwhere(np.abs(section[::4, ::4] - 0.85) > 0.4) * 4
    for _ in range(rng.poisson(rng.choice([0.0, 1.5, 4.0]))):
        place = beside[rng.integers(len(beside))] if len(beside) and rng.random() < 0.5 else rng.integers(section.shape)
        centre_mm = [float(at * pixel_mm + rng.normal(0, 8)) for at in place]
        dy_mm, dx_mm = y_mm - centre_mm[0], x_mm - centre_mm[1]
        angle, across_mm, along_mm = rng.normal(0, 0.9), rng.uniform(7, 28), rng.uniform(15, 70)
        across = dy_mm * math.cos(angle) - dx_mm * math.sin(angle)
        along = dy_mm * math.sin(angle) + dx_mm * math.cos(angle)
        total += rng.normal(0, 0.05) * np.exp(-((across / across_mm) ** 2) - (along / along_mm) ** 2)
    return total * np.minimum(section + 0.1, 1)


def _leave_out_parts(planned: np.ndarray, rng: Generator) -> None:
    """A planning CT can end before the CBCT does, and at a slant."""
    chance, side = rng.random(), planned.shape[1]
    if chance < 0.09:
        planned[:] = NO_DATA
    elif chance < 0.13:
        y, x = np.ogrid[:side, :side]
        slope_y, slope_x = rng.normal(0, 1 / side, 2)
        height = slope_y * (y - side / 2) + slope_x * (x - side / 2) + rng.normal(0, 0.5)
        planned[(np.arange(-1, 2) * rng.choice([-1, 1]))[:, None, None] > height] = NO_DATA
