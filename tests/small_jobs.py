"""Settings and helpers that make a whole job take a moment."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import SimpleITK as sitk
import torch

from cbct2ct.networks import UNet
from cbct2ct.store import bundles

COARSE = {"pixel_mm": 6.0, "crop_size": [64, 64]}
TINY = COARSE | {"network_def::widths": [4, 8], "stage_epochs": [1, 1, 1], "epoch_steps": 2, "batch_size": 4}


def as_options(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", repr(value))]


def run_module(*arguments, status=0, flags=(), **options):
    """In a new interpreter. Where that is not the point, `run_forked` is seconds faster."""
    command, environment = [sys.executable, *flags, "-m", *map(str, arguments)], os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, text=True, capture_output=True, timeout=300, **options)
    assert result.returncode == status, result.stderr
    return result.stdout, result.stderr


def weights(run, name="model.pt"):
    return torch.load(run / "models" / name, weights_only=True)


def voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path)).astype(np.float32)


def constant_bundle(folder, correction_hu=0.0, name="cervical_pelvis", **settings):
    """A bundle whose network adds `correction_hu` to every voxel. With 0 it is the identity."""
    shutil.copytree(bundles.stock_bundles()[name], folder)
    arguments = {"widths": [2, 2], "context_slices": 1, "unshuffle": 2, "predict_correction": True}
    config = bundles.read_config(folder, "inference") | {"context_slices": 1, "skip_air": True} | settings
    config["network_def"] = {"_target_": "cbct2ct.networks.UNet", **arguments}
    (folder / "configs" / "inference.yaml").unlink()
    (folder / "configs" / "inference.json").write_text(json.dumps(config))
    network = UNet(**arguments)
    network.head.bias.data[:4] = correction_hu / 100
    (folder / "models").mkdir()
    torch.save(network.state_dict(), folder / "models" / "model.pt")
    return folder


def marked_scan(spacing_mm=(2.0, 3.0, 4.0), half_width_mm=110.0, slices=8, seed=0):
    """A lopsided, noisy body with metal and a pocket darker than air, and the voxels well inside and outside it."""
    counts = round((2 * half_width_mm + 70) / spacing_mm[0]), round(220 / spacing_mm[1]), slices
    x, y, z = (np.arange(count) - (count - 1) / 2 for count in counts)
    x_mm, y_mm, z = np.broadcast_arrays(x * spacing_mm[0], y[:, None] * spacing_mm[1], z[:, None, None])
    radius = np.hypot((x_mm - 9) / half_width_mm, (y_mm + 6) / 75)
    hu = np.where(radius < 1, 0.3 * x_mm + 0.5 * y_mm + 4 * z, -985) + np.random.default_rng(seed).normal(
        0, 12, radius.shape
    )
    hu[(np.hypot(x_mm - 45, y_mm + 25) < 8) & (z > 0)] = 5200
    hu[(np.hypot(x_mm + 30, y_mm - 15) < 10) & (z < 0)] = -1060
    image = sitk.GetImageFromArray(np.round(hu).astype(np.float32))
    image.SetSpacing(spacing_mm)
    image.SetOrigin((-131.5, 40.25, 310.0))
    return image, radius < 0.93, radius > 1.12


def ball(image, centre_mm, radius_mm):
    grid = image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()
    points_mm = sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat32, *grid))
    return np.linalg.norm(points_mm - np.float32(centre_mm), axis=-1) <= radius_mm


def with_ball(image, centre_mm, radius_mm, *, to_hu=None, plus_hu=0):
    values, inside = sitk.GetArrayFromImage(image), ball(image, centre_mm, radius_mm)
    values[inside] = values[inside] + plus_hu if to_hu is None else to_hu
    changed = sitk.GetImageFromArray(values)
    changed.CopyInformation(image)
    return changed


def lopsided(ct):
    """A generated patient who leans to one side, and so is unlike the mirror image."""
    shear = sitk.AffineTransform(3)
    shear.SetCenter(ct.TransformContinuousIndexToPhysicalPoint([(count - 1) / 2 for count in ct.GetSize()]))
    shear.Shear(0, 1, 0.12)
    return sitk.Resample(ct, shear, sitk.sitkLinear, -1000)


def mirrored(image):
    flipped = image[::-1]
    flipped.CopyInformation(image)
    return flipped
