"""The daily job through each interface, against the cervical paper's network alone in eager torch.

CBCT2CT_DATA=FOLDER python benchmarks/conversion.py [RUN]

It times `ct_guided`, from a DICOM planning CT; or RUN, a trained cervical_pelvis compact run, with no planning CT.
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
from common import data_folder, median_seconds, peak_mb, planning_ct, run_module

CASES = ("pelvis_a", "pelvis_b")


@torch.no_grad()
def seconds_a_slice(network: torch.nn.Module, image: torch.Tensor, repeats: int) -> float:
    network(image)
    return median_seconds(partial(network, image), repeats)


def large_scan(scan: Path, folder: Path) -> Path:
    """The scan in 264 thin slices."""
    image = sitk.ReadImage(scan)
    spacing = [*image.GetSpacing()[:2], (image.GetDepth() - 1) * image.GetSpacing()[2] / 264]
    large = sitk.Resample(image, (512, 512, 264), outputOrigin=image.GetOrigin(), outputSpacing=spacing)
    sitk.WriteImage(large, folder / "large.nii.gz")
    return folder / "large.nii.gz"


def main(scratch: Path, run: str = "ct_guided") -> None:
    config = ConfigParser(bundle.read_config(bundle.find_bundle("cervical_pelvis"), "inference"))
    paper_s = seconds_a_slice(config.get_parsed_content("network_def").eval(), torch.rand(1, 1, 400, 400), 3)
    root, guided, out = bundle.find_bundle(run), run == "ct_guided", scratch / "out"
    stack = torch.rand(1, 6 if guided else 3, 400, 400).contiguous(memory_format=torch.channels_last)
    ours_s = seconds_a_slice(fold_norms(network_of(root)), stack, 30)
    print(f"A 400x400 slice: paper {paper_s:.2f} s, ours {ours_s:.3f} s, {paper_s / ours_s:.0f} times as fast\n")

    scans = {data_folder() / "cases" / name / "cbct.nii.gz": planning_ct(name, scratch) for name in CASES}
    scans[large_scan(list(scans)[1], scratch)] = list(scans.values())[1]
    print("| Voxels | Paper's network alone | Command | Python | `monai.bundle run` | Memory |\n" + "|---" * 6 + "|")
    for number, (scan, ct) in enumerate(scans.items()):
        with_ct = ["--ct", ct] * guided
        command = "convert", scan, "--bundle", root, "--out", out, "--overwrite", *with_ct
        jobs = (
            partial(run_module, "cbct2ct", *command),
            partial(convert, scan, bundle=root, ct=ct if guided else None, out=out, overwrite=True),
            partial(
                run_module,
                *("monai.bundle", "run", "inference", "--config_file", bundle.config_file(root, "inference")),
                *("--dataset_dir", scan, "--output_dir", out, "--overwrite", True, *with_ct),
            ),
        )
        size, memory_mb = sitk.ReadImage(scan).GetSize(), peak_mb(*command)
        peer_s, seconds = paper_s * size[2], [median_seconds(job, 1 if number else 3) for job in jobs]
        cells = " | ".join(f"{ours_s:.1f} s ({peer_s / ours_s:.1f}x)" for ours_s in seconds)
        print(f"| {'x'.join(map(str, size))} | {peer_s:.0f} s | {cells} | {memory_mb / 1000:.1f} GB |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), *sys.argv[1:])
