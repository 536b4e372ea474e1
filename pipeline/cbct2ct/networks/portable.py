"""A trained network as TorchScript and ONNX, each checked against the original."""

import io
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import nn

from cbct2ct.core.units import HU_PER_ATTENUATION
from cbct2ct.errors import Cbct2ctError
from cbct2ct.networks.trained import fold_norms

_TOLERANCE_HU = 1.0
_CHECKED_SHAPES = ((1, 128, 128), (2, 75, 146))  # The second fits no level's grid.
_OPSET = 17


def write_portable(network: nn.Module, folder: Path, *, channels: int) -> dict[str, float]:
    """Write `model.ts` and `model.onnx`. Returns each one's largest difference from `network`, in HU."""
    network = network.eval()
    folded = fold_norms(network).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    generator = torch.Generator().manual_seed(0)
    shapes = [(count, channels, *sides) for count, *sides in _CHECKED_SHAPES]
    samples = [0.9 + 0.2 * torch.rand(shape, generator=generator) for shape in shapes]
    onnxruntime.disable_telemetry_events()
    # Torch calls both exporters deprecated, but the MONAI zoo asks for TorchScript.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        _write_torchscript(folded, folder / "model.ts")
        axes = {0: "slices", 2: "height", 3: "width"}
        names: dict[str, Any] = {"input_names": ["image"], "output_names": ["pred"]}
        names["dynamic_axes"] = {"image": axes, "pred": axes}
        torch.onnx.export(
            folded, (samples[0],), str(folder / "model.onnx"), opset_version=_OPSET, dynamo=False, **names
        )
        session = onnxruntime.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
        copies: dict[str, Callable] = {
            "torchscript": torch.jit.load(str(folder / "model.ts")),
            "onnx": lambda sample: torch.from_numpy(session.run(None, {"image": sample.numpy()})[0]),
        }
        return {name: _check(name, copy, network, samples) for name, copy in copies.items()}


def _write_torchscript(network: nn.Module, path: Path) -> None:
    """Without the debugging records, which hold the paths of this machine's source files."""
    scripted = io.BytesIO()
    torch.jit.save(torch.jit.script(network), scripted)
    with zipfile.ZipFile(scripted) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))


def _check(name: str, copy: Callable, network: nn.Module, samples: list[torch.Tensor]) -> float:
    errors = torch.stack([(copy(sample) - network(sample)).abs().max() for sample in samples])
    error_hu = float(errors.max()) * HU_PER_ATTENUATION
    if not error_hu <= _TOLERANCE_HU:
        raise Cbct2ctError(
            f"The {name} copy differs from the network by {error_hu:.1f} HU, so nothing was exported. "
            "Check that the run converts a scan properly."
        )
    return round(error_hu, 4)
