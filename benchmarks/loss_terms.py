"""The size of each term of the cervical paper's loss, and of its gradient, for several choices of units.

python benchmarks/loss_terms.py RUN PREPARED
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from cbct2ct.networks.trained import network_of
from cbct2ct.store.bundles import read_config
from cbct2ct.store.datalist import read_datalist
from cbct2ct.training import SliceDataset, SynthesisLoss


def main(run: Path, prepared: Path) -> None:
    settings = {name: read_config(run, "train")[name] for name in ("pixel_mm", "window_hu", "context_slices")}
    batch = next(iter(DataLoader(SliceDataset(read_datalist(prepared)["training"], seed=0, **settings), 16)))
    with torch.no_grad():
        images = {
            "CBCT": batch["image"][:, [settings["context_slices"]]],
            "trained": network_of(run).eval()(batch["image"]),
        }
    print("Weighted value, and share of the gradient's length at the image, of MAE, MS-SSIM and gradient difference")
    for units_hu in ((1, 1), (1000, 1000), (1000, 200)):
        units = dict(zip(("unit_hu", "gradient_unit_hu"), units_hu, strict=True))
        loss = SynthesisLoss(weights=[1, 3, 2], window_hu=settings["window_hu"], dense_hu=500, other_weight=5, **units)
        for name, image in images.items():
            terms = loss.terms(image.requires_grad_(), batch["label"], batch["valid"]).values()
            lengths = [torch.autograd.grad(term, image, retain_graph=True)[0].norm() for term in terms]
            cells = (f"{term:10.3f} {length / sum(lengths):4.0%}" for term, length in zip(terms, lengths, strict=True))
            print(f"{units_hu!s:12} HU {name:8}", *cells)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
