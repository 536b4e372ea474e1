import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import torch

from cbct2ct.networks import SliceStackInferer, UNet
from cbct2ct.networks.on_cpu import OnCPU
from cbct2ct.networks.trained import Ensemble, fastest_on, fold_norms
from cbct2ct.networks.unet import with_expected_error
from cbct2ct.networks.winograd import WinogradConv2d

CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(1, 16, 1, 1), (2, 17, 5, 7), (3, 24, 8, 4), (1, 40, 67, 130)])
@pytest.mark.parametrize("dilation", [1, 2, 3, 4])
@torch.no_grad()
def test_it_gives_the_plain_convolution_at_any_size(shape, dilation):
    torch.manual_seed(0)
    plain, images = torch.nn.Conv2d(shape[1], 19, 3, 1, dilation, dilation, bias=shape[0] > 1), torch.randn(shape)
    assert torch.allclose(WinogradConv2d(plain)(images), plain(images), atol=1e-4)
    images[0, 0, 0, 0] = torch.nan  # A network that has diverged must still show it.
    assert WinogradConv2d(plain)(images)[0, :, 0, 0].isnan().all()


@pytest.mark.parametrize(
    "settings",
    [
        {"guided": True, "unshuffle": 2, "dilations": [2, 4], "expected_error": True, "residual": False},
        {"unshuffle": 3, "predict_correction": True, "relu_after_transpose": True},
        {"skip_connections": False, "batch_norm": False},
    ],
)
@torch.no_grad()
def test_every_kind_of_layer_gives_what_it_stands_in_for(settings):
    torch.manual_seed(0)
    network = with_expected_error(UNet(widths=[16, 20, 24], context_slices=1, **settings)).eval()
    for parameter in network.parameters():  # Some start at 0, which would hide the layers before them.
        parameter += 0.03 * torch.randn_like(parameter)
    images = torch.rand(2, 6 if network.guided else 3, 37, 50)
    assert torch.allclose(OnCPU(fold_norms(network))(images), network(images), atol=2e-4)


@torch.no_grad()
def test_a_volume_shared_among_threads_is_the_same_and_leaves_torchs_threads_as_they_were():
    torch.manual_seed(0)
    network, volume = fold_norms(UNet(widths=[16, 24], context_slices=1, unshuffle=2)), torch.rand(1, 1, 45, 30, 7)
    fast, inferer, threads = fastest_on(CPU, network), SliceStackInferer(context_slices=1), set()
    assert any(isinstance(one, WinogradConv2d) for one in fast.modules())
    assert not any(isinstance(one, WinogradConv2d) for one in network.modules())
    fast.register_forward_pre_hook(lambda *_: threads.add(threading.current_thread()))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert torch.allclose(inferer(volume, fast), inferer(volume, network), atol=1e-4)
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(before)
    assert threads and threading.current_thread() not in threads
    fast.stopped = True
    with pytest.raises(CancelledError):
        inferer(volume, fast)


def test_only_our_own_network_on_a_cpu_is_changed():
    ours, theirs = UNet(widths=[16]), torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3, padding=1))
    assert isinstance(fastest_on(CPU, Ensemble([ours, ours])), OnCPU)
    assert fastest_on(torch.device("cuda"), ours) is ours and fastest_on(CPU, theirs) is theirs
    assert isinstance(fastest_on(CPU, Ensemble([ours, theirs])), Ensemble)
