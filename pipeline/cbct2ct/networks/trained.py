"""Networks with their trained weights, made ready for inference."""

import copy
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_file
from cbct2ct.networks.on_cpu import OnCPU
from cbct2ct.networks.shapes import for_any_size
from cbct2ct.networks.unet import UNet, with_expected_error
from cbct2ct.store import bundles


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read tensors and plain data, but never code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Torch raises a dozen kinds for a damaged file.
        raise InputError(f"{path} is damaged or is not a checkpoint. Copy it again, or train again.") from error


def write_checkpoint(content: dict[str, Any], path: Path) -> None:
    """Write a checkpoint, whole or not at all."""
    # Through memory, so that a full disk is an ordinary OSError and the bytes do not depend on the file's name.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_file(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def save_weights(network: nn.Module, path: Path) -> None:
    """Write a network's weights so that any device can load them."""
    write_checkpoint({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, path)


def load_weights(network: nn.Module, root: Path | str, *, may_lack: tuple[str, ...] = ()) -> nn.Module:
    """Fill `network` with the weights of the trained bundle at `root`, which `may_lack` the parts of these names."""
    path = bundles.weights_file(Path(root))
    untrained = {name: value for name, value in network.state_dict().items() if name.split(".")[0] in may_lack}
    try:
        network.load_state_dict(untrained | read_checkpoint(path))
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The weights in {root} do not fit this network. Use the preset and network settings that they were "
            "trained with; a run's own configs hold them."
        ) from error
    return network


def fold_norms(network: nn.Module) -> nn.Module:
    """A copy for inference, with each batch norm merged into the convolution before it."""
    network = copy.deepcopy(network).eval()
    for layers in [module for module in network.modules() if type(module) is nn.Sequential]:
        for index in range(1, len(layers)):
            convolution, norm = layers[index - 1], layers[index]
            is_fixed = isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats
            if type(convolution) in (nn.Conv2d, nn.ConvTranspose2d) and is_fixed and convolution.groups == 1:
                layers[index - 1] = fuse_conv_bn_eval(convolution, norm, transpose=convolution.transposed)  # type: ignore[type-var, arg-type]
                layers[index] = nn.Identity()
    return network


class Ensemble(nn.Module):
    """Gives three channels: the members' mean, the error that they expect or else 0, and their standard deviation."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """Run every member."""
        preds = (member(image) for member in self.members)
        outputs = torch.stack([torch.cat([pred, torch.zeros_like(pred)], dim=1)[:, :2] for pred in preds])
        mean = outputs.mean(0)
        spread = ((outputs - mean)[:, :, :1].square().sum(0) / (len(outputs) - 1)).sqrt()
        return torch.cat([mean, spread], dim=1)


def fastest_on(device: torch.device, network: nn.Module) -> nn.Module:
    """What `load_trained` gave, in its fastest form for this device. Only our own network is known to bear threads."""
    members = network.members if isinstance(network, Ensemble) else [network]
    return OnCPU(network) if device.type == "cpu" and all(type(one) is UNet for one in members) else network


def network_of(root: Path | str) -> nn.Module:
    """The network of a trained bundle, as its own config defines it."""
    # Building it draws the weights that are then replaced.
    with torch.random.fork_rng([]), bundles.own_scripts(Path(root)):
        network = ConfigParser(bundles.read_config(Path(root), "inference")).get_parsed_content("network_def")
        return load_weights(network, root)


def load_trained(*, network: nn.Module, bundle_root: Path | str, other_runs: Sequence[Path | str] = ()) -> nn.Module:
    """`network` with the bundle's weights, averaged with those of `other_runs` if there are any."""
    members = [load_weights(network, bundle_root), *(network_of(Path(run)) for run in other_runs)]
    folded = [for_any_size(with_expected_error(fold_norms(member))) for member in members]
    return Ensemble(folded) if other_runs else folded[0]
