"""A slice of a treatment day, for a network that is guided by the planning CT: all simulated, or from a real pair.

Arrays are three neighbouring slices of attenuation, and `NO_DATA` marks what a scan lacks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage
from torch.nn import functional

from cbct2ct.core.morphology import convex_hulls, dilate
from cbct2ct.core.units import NO_DATA
from cbct2ct.masks.surroundings import SHELL_REACH_MM, SKIN_BLUR_MM
from cbct2ct.planning_ct.shading import shading_gain
from cbct2ct.simulation.changes import Painter, smooth_noise
from cbct2ct.simulation.motion import breathing, passing_gas, stirring_bowel
from cbct2ct.simulation.scanner import Scanner, draw_field_radius_mm

Rates = dict[Callable[[Painter], object], float]

# How many of each change a trunk's slice has, on average: in both scans, today only, and on the planning day only.
_BOTH: Rates = {Painter.denser_or_lighter: 0.3, Painter.gas: 0.3, Painter.lung: 0.03, Painter.mass_in_lung: 0.2}
_BOTH |= {Painter.metal: 0.3, Painter.hips: 0.07, Painter.shell: 0.1, Painter.noise: 0.25}
_EITHER: Rates = {Painter.organ: 0.35, Painter.moved: 0.3, Painter.gas_gone: 0.4, Painter.bolus: 0.15}
_EITHER |= {Painter.shell: 0.06}
_TODAY = _EITHER | {Painter.denser_or_lighter: 1.3, Painter.gas: 1.2, Painter.mass_in_lung: 1.0}
_TODAY |= {Painter.metal: 0.12, Painter.contrast_agent: 0.1}
_PLANNED = _EITHER | {Painter.denser_or_lighter: 0.8, Painter.gas: 0.8, Painter.mass_in_lung: 0.4}
_PLANNED |= {Painter.metal: 0.06, Painter.contrast_agent: 0.7}
_TRUNK_MM2, _CHANGED_ATTENUATION = 55_000.0, 0.03
_DEPTH_SLICES, _SLICE_MM, _MARGIN_MM, _WIDEST_MM, _SURVEY_STEP = 3, 3.0, 22.0, 600.0, 4


@dataclass(frozen=True)
class Day:
    """Both scans as the network gets them, and the middle slice of the CT that the day would have given."""

    cbct: np.ndarray  # Without its slow shading.
    guide: np.ndarray  # The planning CT, as registration leaves it.
    truth: np.ndarray
    known: np.ndarray  # Where the truth can be learnt from.
    changed: np.ndarray  # Where the anatomy differs between the days.


def simulate_day(ct: np.ndarray, z: int, rng: Generator, *, pixel_mm: float, ceiling: float) -> Day:
    """Slice `z` of a planning CT, resized, turned and mirrored at random, on another day and in a random scanner."""
    block = _slab(ct, z, _DEPTH_SLICES)
    _paint(block, _BOTH, rng, pixel_mm)
    places = _turned_grid(block, rng, pixel_mm)
    today = _sampled(block, places)
    planned = _sampled(block, places + _registration_error(today[1], rng, pixel_mm))
    # Patients and CT scanners differ in their soft tissue and bone, so these have to be read from the planning CT.
    offset, bone, washed = rng.normal(0, 0.012), rng.uniform(-0.15, 0.25), rng.choice(3, p=[0.2, 0.3, 0.5])
    wash_seed, before = rng.integers(2**31), []
    for number, slices in enumerate((today, planned)):
        if number < washed:
            Painter(slices, np.random.default_rng(wash_seed), pixel_mm).wash_out()
        slices += offset * np.minimum(slices, 1) + bone * np.maximum(slices - 1.1, 0)
        before.append(slices[1].copy())
    busy = float(rng.choice([0.3, 1.0, 1.6]))
    for slices, rates in (today, _TODAY), (planned, _PLANNED):
        _paint(slices, rates, rng, pixel_mm, busy)
    # Where the guide is no help, the network would otherwise learn to give usual tissue, whatever the CBCT shows.
    if (unlike := (np.abs(today[1] - planned[1]) > 0.1) & (np.abs(today[1] - 1) < 0.15)).any() and rng.random() < 0.5:
        Painter(today, rng, pixel_mm).denser_or_lighter(unlike)
    today, planned = np.clip(today, 0, ceiling), np.clip(planned, 0, ceiling)
    cbct, shown = _scan(today, planned, rng, pixel_mm)
    changed = np.abs(today[1] - before[0]) + np.abs(planned[1] - before[1]) > _CHANGED_ATTENUATION
    if (planned[1] >= ceiling).sum() * pixel_mm**2 > 30 and rng.random() < 0.4:  # Metal streaks a planning CT too.
        ct_scanner = Scanner(field_radius_mm=_WIDEST_MM / 2, metal=rng.uniform(0, 3), hardening=rng.uniform(0, 0.25))
        planned = np.minimum(ct_scanner.scan(planned, rng, pixel_mm=pixel_mm), ceiling) * (planned > 0.02)
    return _finished(Day(cbct, planned, today[1] * shown, shown, changed), rng, pixel_mm, ceiling)


def restage_pair(scans: Mapping[str, np.ndarray], z: int, rng: Generator, *, pixel_mm: float, ceiling: float) -> Day:
    """Slice `z` of a prepared pair. Its registered CT is the truth, and so must not be the guide.

    The guide is that CT on another day: misplaced and changed. The real CBCT and the truth get changes of their own.
    """
    block, cbct = _slab(scans["label"], z, _DEPTH_SLICES), _slab(scans["image"], z, 1)
    today = block[_DEPTH_SLICES - 1 : _DEPTH_SLICES + 2].copy()
    places = torch.stack(torch.meshgrid(*(torch.arange(float(n)) for n in today.shape), indexing="ij"))
    places[0] += _DEPTH_SLICES - 1
    planned = _sampled(block, places + _registration_error(today[1], rng, pixel_mm))
    cbct[~convex_hulls(_slab(scans["valid"], z, 1) > 0)] = NO_DATA  # Beyond the field of view.
    gain = shading_gain(torch.from_numpy(cbct), torch.from_numpy(today), (_SLICE_MM, pixel_mm, pixel_mm)).numpy()
    before, contrast = (today.copy(), planned[1].copy()), _contrast(cbct[1] / gain[1], today[1], pixel_mm)
    _paint(planned, _PLANNED, rng, pixel_mm, 1.6)
    _paint(today, {Painter.denser_or_lighter: 2.0, Painter.organ: 0.4}, rng, pixel_mm)
    change = ndimage.gaussian_filter(today - before[0], 0.7 / pixel_mm, axes=(1, 2))
    cbct = np.where(cbct > 0, np.maximum(cbct + contrast * gain * change, 0), cbct)
    changed = np.abs(today[1] - before[0][1]) + np.abs(planned[1] - before[1]) > _CHANGED_ATTENUATION
    known = (scans["valid"][z] > 0) & (scans["body"][z] > 0)
    return _finished(Day(cbct, np.clip(planned, 0, ceiling), today[1], known, changed), rng, pixel_mm, ceiling)


def _contrast(cbct: np.ndarray, ct: np.ndarray, pixel_mm: float) -> float:
    """The share of the CT's contrast between fat and muscle that the CBCT shows."""
    soft = ndimage.binary_erosion((np.abs(ct - 0.97) < 0.15) & (np.abs(cbct - 0.97) < 0.3), iterations=2)
    weights = ndimage.uniform_filter(soft.astype(np.float32), round(30 / pixel_mm) | 1) + 1e-6
    shown, true = (
        (ndimage.uniform_filter(each, 3) - ndimage.uniform_filter(each * soft, round(30 / pixel_mm) | 1) / weights)[
            soft
        ]
        for each in (cbct, ct)
    )
    return float(np.clip(((shown * true).sum() + 0.01) / ((true * true).sum() + 0.01), 0.3, 1.5))


def _finished(day: Day, rng: Generator, pixel_mm: float, ceiling: float) -> Day:
    """Take out the CBCT's shading, as a conversion does. Now and then a scan lacks slices."""
    cbct, guide = np.where(day.cbct < 0, day.cbct, np.minimum(day.cbct, ceiling)), day.guide
    if (chance := rng.random()) < 0.1:
        guide[:] = NO_DATA
    elif chance < 0.13:  # A planning CT ends at a slant.
        y, x = (axis / count - 0.5 for axis, count in zip(np.indices(guide.shape[1:]), guide.shape[1:], strict=True))
        height = rng.normal() * y + rng.normal() * x + rng.normal(0, 0.5)
        guide[(np.arange(-1, 2) * rng.choice([-1, 1]))[:, None, None] > height] = NO_DATA
    if rng.random() < 0.04:
        cbct[rng.choice([0, 2])] = NO_DATA
    # A whole scan's gain is smooth along z too, and so fits one slice worse than this would.
    scanned, planned = map(torch.from_numpy, (cbct, guide))
    gain = shading_gain(scanned, planned, (_SLICE_MM, pixel_mm, pixel_mm), fit_rim=rng.random() < 0.7).numpy()
    gain *= np.exp(0.04 * rng.random() ** 4 * smooth_noise(rng, gain.shape[1:], rng.uniform(30, 90) / pixel_mm))
    return replace(day, cbct=np.where(cbct < 0, cbct, np.minimum(cbct / gain, ceiling)))


def _slab(volume: np.ndarray, z: int, reach: int) -> np.ndarray:
    return np.array(volume[np.clip(np.arange(z - reach, z + reach + 1), 0, len(volume) - 1)], np.float32)


def _paint(slices: np.ndarray, rates: Rates, rng: Generator, pixel_mm: float, busy: float = 1.0) -> list:
    """Make each change as often as its rate and the body's size say. Returns what they return."""
    area_mm2 = (slices[len(slices) // 2, ::_SURVEY_STEP, ::_SURVEY_STEP] > 0.05).sum() * (_SURVEY_STEP * pixel_mm) ** 2
    painter, busy = Painter(slices, rng, pixel_mm), busy * np.clip(area_mm2 / _TRUNK_MM2, 0.35, 1.2)
    return [change(painter) for change, rate in rates.items() for _ in range(rng.poisson(busy * rate))]


def _turned_grid(block: np.ndarray, rng: Generator, pixel_mm: float) -> torch.Tensor:
    """The (z, y, x) in `block` of three new slices that hold its body, with a margin."""
    angle = rng.uniform(-0.2, 0.2) + (rng.uniform(0, 2 * np.pi) if rng.random() < 0.08 else 0)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [1, rng.choice([-1, 1])]
    to_block = turn * np.exp(rng.uniform(-0.17, 0.2) + rng.uniform(-0.07, 0.07, 2))
    body = np.argwhere(block[_DEPTH_SLICES, ::_SURVEY_STEP, ::_SURVEY_STEP] > 0.5) * _SURVEY_STEP
    turned = np.linalg.solve(to_block, (body if len(body) else np.zeros((1, 2))).T)
    sides = np.minimum(np.ptp(turned, axis=1) + 2 * _MARGIN_MM / pixel_mm, _WIDEST_MM / pixel_mm).astype(int) + 8
    corner = (turned.min(axis=1) + turned.max(axis=1) - sides) / 2
    y, x = (torch.arange(side) + float(start) for side, start in zip(sides, corner, strict=True))
    z = _DEPTH_SLICES + torch.arange(-1, 2) * rng.uniform(0.5, 1.25) + rng.uniform(-0.5, 0.5)
    in_plane = (along_y * y[:, None] + along_x * x for along_y, along_x in to_block.tolist())
    return torch.stack(torch.broadcast_tensors(z[:, None, None], *in_plane))


def _sampled(block: np.ndarray, places: torch.Tensor) -> np.ndarray:
    grid = places.permute(1, 2, 3, 0) * (2 / (torch.tensor(block.shape) - 1)) - 1
    return functional.grid_sample(torch.from_numpy(block)[None, None], grid.flip(-1)[None], align_corners=True)[
        0, 0
    ].numpy()


def _registration_error(section: np.ndarray, rng: Generator, pixel_mm: float) -> torch.Tensor:
    """In voxels. It is smooth, and mostly small at bone. In the abdomen it can be more than a centimetre."""
    survey, cell_mm = section[::_SURVEY_STEP, ::_SURVEY_STEP], _SURVEY_STEP * pixel_mm
    size_mm = rng.uniform(*[(0.1, 0.4), (0.4, 1), (1, 3), (3, 10)][rng.choice(4, p=[0.35, 0.35, 0.18, 0.12])])
    step = (rng.uniform(10, 35) + 2 * size_mm) / cell_mm
    error_mm = size_mm * np.stack([smooth_noise(rng, survey.shape, step) for _ in range(3)])
    body = ndimage.binary_fill_holes(survey > 0.5)
    if rng.random() < 0.9:  # A registration sees bone and skin.
        free = np.minimum(ndimage.distance_transform_edt(body & (survey < 1.25)) * cell_mm / (8 + 2.5 * size_mm), 1)
        error_mm *= ndimage.uniform_filter(free + (1 - free) * min(rng.uniform(0.1, 0.5) / size_mm, 1), 3)
    if rng.random() < 0.6:  # It does not follow all of a loss or gain of weight.
        inwards = np.gradient(ndimage.gaussian_filter(body.astype(np.float32), rng.uniform(3, 8) / cell_mm))
        lost_mm = rng.normal(0.8, 1.2) + rng.uniform(0, 2) * smooth_noise(rng, survey.shape, 50 / cell_mm)
        error_mm[1:] += lost_mm * np.stack(inwards) / (np.abs(inwards).max() + 1e-6)
    error = torch.from_numpy(error_mm) / torch.tensor([_SLICE_MM, pixel_mm, pixel_mm])[:, None, None]
    error[0].clamp_(-1.2, 1.2)
    return functional.interpolate(error[None], section.shape, mode="bilinear")[0, :, None]


def _scan(today: np.ndarray, planned: np.ndarray, rng: Generator, pixel_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """The masked CBCT, and its middle slice's mask. `today` becomes its mean over the scan."""
    spacing_mm, restless = [pixel_mm] * 3, float(rng.choice([0.0, 1.0, 3.0], p=[0.45, 0.3, 0.25]))
    motions = _paint(today, {passing_gas: 1.0, stirring_bowel: 0.8}, rng, pixel_mm, restless)
    motions += [breathing(Painter(today, rng, pixel_mm))] if rng.random() < 0.06 + 0.1 * restless else []
    if rng.random() < 0.4:  # Real gas leaves worse streaks than its blur would suggest.
        motions = [replace(motion, departures=motion.departures * rng.uniform(1, 2)) for motion in motions]
    skin = ndimage.binary_fill_holes(today[1] > 0.5) | (today > 0.5)
    body = np.argwhere(skin[1] | (not skin[1].any()))
    row, column = body.mean(axis=0) + rng.normal(0, rng.uniform(0.08, 0.45), 2) * body.std(axis=0)
    radius_mm = draw_field_radius_mm(rng, np.ptp(body[:, 1]) * pixel_mm, cut_chance=0.4)
    radius_mm *= rng.uniform(0.5, 1) if rng.random() < 0.07 else 1  # The cone narrows the field at a scan's ends.
    scanner = Scanner.draw(rng, field_radius_mm=radius_mm)

    near = dilate(skin, SHELL_REACH_MM, spacing_mm) | (today > 0.1) | (planned > 0.6) & (rng.random() < 0.5)
    back = max(body[:, 0].max() - round(8 / pixel_mm), 0)
    reach_mm = SKIN_BLUR_MM if rng.random() < 0.7 else rng.uniform(2, 7)  # The mask can hold a piece of the couch.
    near[:, back:] = dilate(skin, reach_mm, spacing_mm)[:, back:] | (today[:, back:] > 0.1)
    on_couch = today + _couch(skin[1], rng, pixel_mm) * np.clip(1 - 2 * today, 0, 1)
    cbct = scanner.scan(on_couch, rng, pixel_mm=pixel_mm, axis=(row, column), motions=motions, where=near.any(axis=0))
    field = scanner.field(today.shape[1:], (row, column), pixel_mm)
    if rng.random() < 0.3:  # Where a scanner's fill is its air, the field is found no wider than what is brighter.
        field = field & convex_hulls((cbct[1:2] > 0) | field & ~near.any(axis=0) & (rng.random() < 0.5))[0]
    return np.where(field, cbct * near, np.float32(NO_DATA)), field & near[1]


def _couch(body: np.ndarray, rng: Generator, pixel_mm: float) -> np.ndarray:
    """A couch top just behind the body: foam under a thin, dense skin."""
    top = np.flatnonzero(body.any(axis=1)).max(initial=0) + rng.uniform(-2, 9) / pixel_mm
    depth_mm = (np.arange(len(body), dtype=np.float32)[:, None] - float(top)) * pixel_mm
    skin = np.clip(np.minimum(depth_mm, rng.uniform(1.5, 7) - depth_mm) + 0.5, 0, 1)
    return (rng.uniform(0, 1) * skin + rng.uniform(0, 0.12) * (depth_mm > 0)).astype(np.float32)
