import pytest
import torch
from monai.bundle import ConfigParser

from cbct2ct.errors import InputError
from cbct2ct.networks import SliceStackInferer, UNet
from cbct2ct.networks.trained import Ensemble, fold_norms
from cbct2ct.networks.unet import with_expected_error
from cbct2ct.store import bundles


def network_of(name, *overlays):
    files = [bundles.config_file(bundles.find_bundle(name), config) for config in ("train", *overlays)]
    return ConfigParser(ConfigParser.load_config_files(files)).get_parsed_content("network_def")


@pytest.mark.parametrize(
    ("name", "overlays", "millions"),
    [("cervical_pelvis", [], 32.4), ("head_neck", [], 124.4), ("cervical_pelvis", ["compact"], 0.94)],
)
def test_networks_have_the_expected_size(name, overlays, millions):
    with torch.device("meta"):
        network = network_of(name, *overlays)
    assert sum(weights.numel() for weights in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"residual": False, "unshuffle": 2, "context_slices": 2}, {"skip_connections": False}, {"batch_norm": False}],
)
def test_folding_changes_no_output_at_any_size(arguments):
    torch.manual_seed(0)
    network = UNet(widths=[4, 4, 8], **arguments)
    image = torch.rand(2, 2 * network.context_slices + 1, 37, 50)
    network(image)  # Moves the norms' statistics off their start.
    folded = fold_norms(network)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    assert folded(image).shape == (2, 1, 37, 50)
    assert torch.allclose(folded(image), network.eval()(image), atol=1e-5)


def test_the_network_gets_rows_of_y_and_slices_from_foot_to_head():
    volume, seen = torch.rand(1, 1, 6, 5, 4), []

    def slice_above(stacks):
        seen.append(stacks)
        return stacks[:, 2:]

    result = SliceStackInferer(context_slices=1, batch_size=3)(volume, slice_above)
    assert torch.equal(seen[0][1, 1], volume[0, 0, :, :, 1].T)
    assert torch.equal(result, volume[..., [1, 2, 3, 3]])


def test_air_is_skipped_and_stays_air():
    volume, shapes = torch.zeros(1, 1, 200, 200, 4), []
    volume[..., 60:100, 150:200, 1:3] = 1

    def doubled(stacks):
        shapes.append(stacks.shape[2:])
        return 2 * stacks

    assert torch.equal(SliceStackInferer(skip_air=True)(volume, doubled), 2 * volume)
    assert shapes == [(58, 64)] * 2


def test_an_ensemble_gives_mean_and_sample_deviation():
    members = [torch.nn.Threshold(9, value) for value in (1.0, 2.0, 6.0)]
    assert Ensemble(members)(torch.zeros(1, 1, 1, 1)).flatten().tolist() == pytest.approx([3, 0, 7**0.5])


def test_impossible_arguments_are_refused():
    with pytest.raises(InputError, match="must be positive"):
        UNet(widths=[4, 0])
    with pytest.raises(InputError, match="1 or more"):
        SliceStackInferer(batch_size=0)


def test_untrained_context_changes_nothing_and_then_sees_further():
    torch.manual_seed(0)
    plain, wide = (UNet(widths=[4, 8], dilations=dilations, expected_error=True).eval() for dilations in ([], [2, 4]))
    wide.load_state_dict(wide.state_dict() | plain.state_dict())
    image = torch.rand(1, 1, 64, 64, requires_grad=True)
    assert torch.equal(plain(image), wide(image)) and with_expected_error(wide)(image).shape == (1, 2, 64, 64)
    for block in wide.context:
        torch.nn.init.ones_(block.layers[-1].weight)
    near, far = (torch.autograd.grad(one(image)[0, 0, 32, 0], image)[0][..., 20:].any() for one in (plain, wide))
    assert far and not near
