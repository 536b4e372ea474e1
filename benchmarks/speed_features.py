"""Each feature as a command, a Python call and a `monai.bundle run`. They run in the folder of one input."""

import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from speed_peers import TRAINING_STEPS

GENERATED, PUBLIC = ("small", "usual", "large"), ("pelvis_a", "pelvis_b")
CBCT, CT, RT = Path("pair/cbct.nii.gz"), Path("pair/ct.nii.gz"), Path("export/rt")
SCHEDULE = {"stage_epochs": [1], "stage_shrink": [1], "epoch_steps": TRAINING_STEPS}
SCHEDULE_OPTIONS = " ".join(f"--{name} {value}" for name, value in SCHEDULE.items())


class Feature(NamedTuple):
    """`python` takes the output's path. If it returns a float, that is its time. Peers' times are added up."""

    peers: tuple[str, ...]
    python: Callable[[Path], Any] | None
    command: str = ""
    bundle: str = ""
    needs: str = ""  # The feature whose output is this one's input.
    sizes: tuple[str, ...] = GENERATED


def job(name: str, module: str = "") -> Callable:
    return getattr(import_module(f"cbct2ct.workflows.{module or name}"), name)


def read(path: Path | str) -> Any:
    return import_module("cbct2ct.io.images").read_image(Path(path))


def write(out: Path, *, as_dicom: bool) -> float:
    from cbct2ct.cases.find import find_cts
    from cbct2ct.core.grids import as_whole_numbers
    from cbct2ct.io.dicom.writer import write_ct_series
    from cbct2ct.io.images import write_image
    from cbct2ct.io.site import Site

    scan = find_cts(Path("export/ct"))[0].cbct
    image, start = as_whole_numbers(read(CT if as_dicom else CBCT)), time.perf_counter()
    if as_dicom:
        write_ct_series(image, out, source=scan, weights_sha256="0" * 64, site=Site())
    else:
        write_image(image, out / "image.nii.gz")
    return time.perf_counter() - start


def compare_dose(out: Path) -> None:
    files = job("DoseFiles", "compare_dose")("patient", RT / "rd.dcm", Path("today.dcm"), RT / "rs.dcm")
    job("compare_dose")([files], out=out, criteria="2/2")


CONVERT = "inference --config_file {bundles}/ct_guided/configs/inference.yaml --output_dir {out} --dataset_dir"
CONFIGS = "{bundles}/cervical_pelvis/configs"
FEATURES = {
    "convert": Feature(
        ("paper_network",),
        lambda out: job("convert")("export", out=out),
        "convert export --out {out}",
        f"{CONVERT} export",
        sizes=(*GENERATED, *PUBLIC),
    ),
    "further-fraction": Feature(
        ("paper_network",),
        lambda out: job("convert")("batch.csv", out=out),
        "convert batch.csv --out {out}",
        f"{CONVERT} batch.csv",
        sizes=(*GENERATED, *PUBLIC),
    ),
    "dose": Feature(
        ("paper_network",),
        lambda out: job("convert")("export", out=out, dose=True),
        "dose export --out {out}",
        f"{CONVERT} export --dose True",
    ),
    "course": Feature(("paper_network",), lambda out: job("course")("export", out=out), "course export --out {out}"),
    "commission": Feature(
        (),
        lambda out: job("commission")("clinic/commissioning.csv", out=out),
        "commission clinic/commissioning.csv --out {out}",
        sizes=("small",),
    ),
    "register": Feature(
        ("elastix_deformable",), lambda out: job("register")(CBCT, CT, out), f"register {CBCT} {CT} --out {{out}}"
    ),
    "register-rigid": Feature(
        ("elastix_rigid",),
        lambda out: job("register")(CBCT, CT, out, rigid=True),
        f"register {CBCT} {CT} --rigid --out {{out}}",
    ),
    "mask": Feature(
        ("itk_mask",), lambda out: job("mask")(CBCT, out / "a.nii.gz"), f"mask {CBCT} --out {{out}}.nii.gz"
    ),
    "prepare": Feature(
        ("elastix_rigid", "itk_mask"),
        lambda out: job("prepare")("pair", bundle="cervical_pelvis", out=out, mask="threshold"),
        "prepare pair --bundle cervical_pelvis --mask threshold --out {out}",
        f"prepare --config_file {CONFIGS}/train.yaml --source pair --mask_method threshold --dataset_dir {{out}}",
    ),
    "train": Feature(
        ("paper_training",),
        lambda out: job("train")("cervical_pelvis", data="prepare", out=out, preset="compact", overrides=SCHEDULE),
        f"train cervical_pelvis --data prepare --out {{out}} --preset compact {SCHEDULE_OPTIONS}",
        f"training --config_file ['{CONFIGS}/train.yaml','{CONFIGS}/compact.yaml'] --dataset_dir prepare "
        f"--output_dir {{out}} {SCHEDULE_OPTIONS}",
        needs="prepare",
    ),
    "export": Feature((), lambda out: job("export")("train", out=out), "export train --out {out}", needs="train"),
    "simulate": Feature((), lambda out: job("simulate")(CT, out=out), f"simulate {CT} --out {{out}}"),
    "evaluate": Feature(
        ("skimage_scores",),
        lambda out: job("evaluate")(CBCT, Path("truth.nii.gz"), mask=Path("body.nii.gz")),
        f"evaluate {CBCT} truth.nii.gz --mask body.nii.gz",
    ),
    "gamma": Feature(
        ("pymedphys_gamma",),
        lambda out: job("gamma")(RT / "rd.dcm", "today.dcm", criteria="2/2"),
        f"gamma {RT}/rd.dcm today.dcm --criteria 2/2",
    ),
    "dvh": Feature(
        ("dicompyler_dvh",),
        lambda out: job("dvh", "doses")(RT / "rd.dcm", RT / "rs.dcm"),
        f"dvh {RT}/rd.dcm {RT}/rs.dcm",
    ),
    "compare-dose": Feature(
        ("pymedphys_gamma", "dicompyler_dvh", "dicompyler_dvh"),
        compare_dose,
        f"compare-dose {RT}/rd.dcm today.dcm {RT}/rs.dcm --criteria 2/2 --out {{out}}",
    ),
    "inspect": Feature(("pydicom_listing",), lambda out: job("inspect")(Path("archive")), "inspect archive"),
    "read-dicom": Feature(("itk_read_dicom",), lambda out: read("export/ct")),
    "read-nifti": Feature(("itk_read_nifti",), lambda out: read(CBCT)),
    "read-mha": Feature(("itk_read_mha",), lambda out: read("cbct.mha")),
    "write-dicom": Feature(("itk_write_dicom",), lambda out: write(out, as_dicom=True)),
    "write-nifti": Feature(("itk_write_nifti",), lambda out: write(out, as_dicom=False)),
}
