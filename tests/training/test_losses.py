import numpy as np
import pytest
import torch
from monai.metrics.regression import compute_ms_ssim
from torchmetrics.functional.image import multiscale_structural_similarity_index_measure

from cbct2ct.errors import InputError
from cbct2ct.training import SynthesisLoss
from cbct2ct.training.losses import ms_ssim
from cbct2ct.training.trainer import coarsen

PAPER = {"weights": [1, 3, 2], "window_hu": [-1000, 1500], "unit_hu": 100, "dense_hu": 500, "other_weight": 5}


def images(side=192):
    generator = torch.Generator().manual_seed(0)
    target = torch.nn.functional.interpolate(2.2 * torch.rand(2, 1, 12, 12, generator=generator), side, mode="bilinear")
    pred = 0.9 * target + 0.08 * torch.randn(target.shape, generator=generator)
    valid = torch.ones_like(target)
    valid[..., :40, :70] = 0
    return pred, target, valid


def test_mae_and_gradient_terms_match_the_papers_formulas():
    pred, target, valid = images()
    pred_hu, target_hu, inside = (
        1000 * pred.double().numpy() - 1000,
        1000 * target.double().numpy() - 1000,
        valid.numpy() > 0,
    )
    error = np.abs(pred_hu - target_hu) / 100
    mae = error[inside & (target_hu > 500)].mean() + 5 * error[inside & (target_hu <= 500)].mean()
    masked_pred, masked_target = (np.where(inside, hu / 100, np.nan) for hu in (pred_hu, target_hu))
    gradient = sum(np.nanmean((np.diff(masked_pred, axis=a) - np.diff(masked_target, axis=a)) ** 2) for a in (2, 3))
    terms = SynthesisLoss(**PAPER).terms(pred, target, valid)
    assert float(terms["mae"]) == pytest.approx(mae, rel=1e-4)
    assert float(terms["gradient"]) == pytest.approx(2 * gradient, rel=1e-4)
    finer = SynthesisLoss(**PAPER, gradient_unit_hu=50).terms(pred, target, valid)
    assert (float(finer["mae"]), float(finer["gradient"])) == pytest.approx((mae, 8 * gradient), rel=1e-4)
    assert float(SynthesisLoss(**PAPER)(pred, target, valid)) == pytest.approx(float(sum(terms.values())))
    plain = SynthesisLoss(weights=[1, 0, 0], window_hu=[-1000, 3071], unit_hu=100)
    assert float(plain(pred, target, valid)) == pytest.approx(error[inside].mean(), rel=1e-4)


def test_ms_ssim_matches_monai_and_torchmetrics():
    pred, target, _ = images()
    ours = ms_ssim(pred, target, 2.5)
    assert torch.allclose(ours, compute_ms_ssim(pred, target, 2, data_range=2.5).flatten(), atol=2e-4)
    other = multiscale_structural_similarity_index_measure(pred, target, data_range=2.5, reduction="none")
    assert torch.allclose(ours, other, atol=1e-3)
    term = SynthesisLoss(**PAPER).terms(pred, target, torch.ones_like(pred))["ms_ssim"]
    assert float(term) == pytest.approx(3 * (1 - float(ours.mean())), abs=1e-5)


def test_small_patches_use_the_scales_that_fit():
    pred, target, _ = images(48)
    weights = np.array([0.0448, 0.2856, 0.3001])
    expected = compute_ms_ssim(pred, target, 2, data_range=2.5, weights=tuple(weights / weights.sum()))
    assert torch.allclose(ms_ssim(pred, target, 2.5), expected.flatten(), atol=2e-4)
    with pytest.raises(InputError, match="Raise patch_size"):
        ms_ssim(pred[..., :8], target[..., :8], 2.5)


@pytest.mark.parametrize("kind", ["air", "constant", "inverted", "empty mask", "half precision"])
def test_loss_and_gradient_are_finite(kind):
    pred, target, valid = images(64)
    pred, target, valid = {
        "air": (0 * pred, 0 * target, valid),
        "constant": (0 * pred + 1, 0 * target + 2, valid),
        "inverted": (2.2 - target, target, valid),
        "empty mask": (pred, target, 0 * valid),
        "half precision": (pred.half(), target, valid),
    }[kind]
    with torch.autocast("cpu", torch.bfloat16):
        loss = SynthesisLoss(**PAPER)(pred.requires_grad_(), target, valid)
    loss.backward()
    assert loss.dtype == torch.float32 and loss.isfinite() and pred.grad.isfinite().all()


def test_invalid_pixels_add_nothing():
    pred, target, valid = images()
    loss = SynthesisLoss(**PAPER)
    assert loss(pred + 9 * (1 - valid), target, valid) == loss(pred.requires_grad_(), target, valid)
    loss(pred, target, valid).backward()
    assert not pred.grad[valid == 0].any()


def test_weights_are_checked():
    with pytest.raises(InputError, match="not all 0"):
        SynthesisLoss(**PAPER | {"weights": [0, 0, 0]})


@pytest.mark.parametrize("factor", [2, 4])
def test_coarse_stages_keep_size_and_place_but_lose_detail(factor):
    ramp = torch.arange(32.0).expand(1, 1, 32, 32)
    stripes, valid = ramp % 2, (ramp < 16).float()
    coarse = coarsen({"image": stripes, "label": ramp, "valid": valid}, factor)
    assert torch.equal(coarse["image"], torch.full_like(stripes, 0.5))
    assert torch.allclose(coarse["label"][..., 4:-4], ramp[..., 4:-4])
    assert coarse["valid"][0, 0, 0].tolist() == [1] * (16 - factor // 2) + [0] * (16 + factor // 2)


def test_the_slow_term_counts_an_offset_and_not_noise():
    loss = SynthesisLoss(weights=[1, 0, 0], window_hu=[-1000, 3071], unit_hu=100, slow_weight=0.5)
    target, noise = torch.ones(1, 1, 16, 16), 0.1 * (-1.0) ** torch.arange(16)
    slow = [float(loss.terms(target + error, target, torch.ones_like(target))["slow"]) for error in (0.1, noise)]
    assert slow == pytest.approx([0.5, 0], abs=1e-5)


def test_the_expected_error_learns_the_mean_error_and_leaves_the_value_alone():
    loss = SynthesisLoss(weights=[1, 0, 0], window_hu=[-1000, 3071], unit_hu=100)
    target, valid, slopes = torch.ones(1, 1, 4, 4), torch.tensor([1.5, 1, 1, 0]).expand(1, 1, 4, 4), []
    for expected in (0.04, 0.06):
        pred = torch.cat([target + torch.tensor([0.01, -0.09, 0.09, -0.01])[:, None], target * expected], dim=1)
        loss.terms(pred.requires_grad_(), target, valid)["expected_error"].backward()
        assert not pred.grad[:, 0].any() and not pred.grad[..., 3].any()
        slopes.append(pred.grad[:, 1].sum())
    assert slopes[0] < 0 < slopes[1]
