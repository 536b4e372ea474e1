"""`compact` against the cervical paper's network in eager torch: a slice, and the whole job through each interface.

CBCT2CT_DATA=FOLDER python benchmarks/conversion.py RUN    (a trained cervical_pelvis compact run)
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import SimpleITK as sitk
import torch
from monai.bundle import ConfigParser

from cbct2ct.io import bundle
from cbct2ct.networks.trained import fold_norms, network_of
from cbct2ct.workflows.convert import convert
from common import data_folder, median_seconds, run_module


@torch.no_grad()
def seconds_a_slice(network: torch.nn.Module, image: torch.Tensor, repeats: int) -> float:
    network(image)
    return median_seconds(partial(network, image), repeats)


def large_scan(scan: Path, folder: Path) -> Path:
    """The scan stretched to 512x512x264 voxels of 1 mm slices."""
    image = sitk.ReadImage(scan)
    spacing = [*image.GetSpacing()[:2], (image.GetDepth() - 1) * image.GetSpacing()[2] / 264]
    large = sitk.Resample(image, (512, 512, 264), outputOrigin=image.GetOrigin(), outputSpacing=spacing)
    large.SetSpacing([*spacing[:2], 1.0])
    sitk.WriteImage(large, folder / "large.nii.gz")
    return folder / "large.nii.gz"


def main(run: Path, scratch: Path) -> None:
    config = ConfigParser(bundle.read_config(bundle.find_bundle("cervical_pelvis"), "inference"))
    paper_s = seconds_a_slice(config.get_parsed_content("network_def").eval(), torch.rand(1, 1, 400, 400), 5)
    stack = torch.rand(1, 3, 400, 400).contiguous(memory_format=torch.channels_last)
    compact_s = seconds_a_slice(fold_norms(network_of(run)), stack, 30)
    print(
        f"A 400x400 slice: paper {paper_s:.2f} s, compact {compact_s:.3f} s, {paper_s / compact_s:.0f} times as fast\n"
    )

    out, cases = scratch / "out", data_folder() / "cases"
    config_file = run / "configs" / "inference.json"
    interfaces = {
        "Command": lambda scan: run_module("cbct2ct", "convert", scan, "--bundle", run, "--out", out, "--overwrite"),
        "Python": lambda scan: convert(scan, bundle=run, out=out, overwrite=True),
        "monai.bundle": lambda scan: run_module(
            *("monai.bundle", "run", "inference", "--config_file", config_file),
            *("--dataset_dir", scan, "--output_dir", out, "--overwrite", True),
        ),
    }
    scans = [cases / name / "cbct.nii.gz" for name in ("pelvis_a", "pelvis_b")]
    print("| Voxels | Paper's network alone | " + " | ".join(interfaces) + " |\n" + "|---" * 5 + "|")
    for scan in (*scans, large_scan(scans[1], scratch)):
        size = sitk.ReadImage(scan).GetSize()
        peer_s = paper_s * size[2]
        seconds = [median_seconds(partial(job, scan), 3 if size[2] < 100 else 1) for job in interfaces.values()]
        cells = " | ".join(f"{ours_s:.1f} s ({peer_s / ours_s:.0f}x)" for ours_s in seconds)
        print(f"| {'x'.join(map(str, size))} | {peer_s:.0f} s | {cells} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary))
