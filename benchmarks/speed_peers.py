"""What a user could pick instead. Each job starts from the same files as ours, in the folder of one input."""

import time
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

TRAINING_STEPS, TRAINING_PATCHES, PATCH_PIXELS = 30, 4, 160
GAMMA_POINTS = 100_000


def _sitk() -> Any:
    """Only when it is needed, so that no other peer's start-up is charged with it."""
    return import_module("SimpleITK")


@cache
def _paper_network() -> Any:
    from monai.bundle import ConfigParser

    from cbct2ct.store import bundles

    config = bundles.read_config(bundles.find_bundle("cervical_pelvis"), "inference")
    return ConfigParser(config).get_parsed_content("network_def")


def paper_network(folder: Path, out: Path) -> float:
    """Alone, in eager torch: its median time for a 400x400 slice, times the slices."""
    import torch

    network, seconds = _paper_network().eval(), []
    with torch.no_grad():
        for _ in range(5):
            start = time.perf_counter()
            network(torch.rand(1, 1, 400, 400))
            seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)) * _sitk().ReadImage(folder / "pair" / "cbct.nii.gz").GetDepth()


def paper_training(folder: Path, out: Path) -> float:
    """The paper's network in a bare loop, on as many patches: its time for the second step, times the steps."""
    import torch

    network = _paper_network().train()
    optimizer = torch.optim.Adam(network.parameters())
    patches = torch.rand(TRAINING_PATCHES, 1, PATCH_PIXELS, PATCH_PIXELS)
    for _ in range(2):
        start = time.perf_counter()
        (network(patches) - patches).abs().mean().backward()
        optimizer.step()
    return (time.perf_counter() - start) * TRAINING_STEPS


def _elastix(folder: Path, out: Path, stages: tuple[str, ...]) -> None:
    """With its default settings, which are many times as fast as SynthRAD's."""
    import itk

    settings = itk.ParameterObject.New()
    for stage in stages:
        defaults = settings.GetDefaultParameterMap(stage)
        defaults["AutomaticTransformInitialization"] = ["true"]
        defaults["WriteResultImage"] = [str(stage == stages[-1]).lower()]
        settings.AddParameterMap(defaults)
    images = (itk.imread(folder / "pair" / f"{role}.nii.gz", itk.F) for role in ("cbct", "ct"))
    moved, _ = itk.elastix_registration_method(*images, parameter_object=settings)
    itk.imwrite(moved.astype(itk.SS), out / "moved.nii.gz")


def elastix_rigid(folder: Path, out: Path) -> None:
    _elastix(folder, out, ("rigid",))


def elastix_deformable(folder: Path, out: Path) -> None:
    _elastix(folder, out, ("rigid", "bspline"))


def threshold_mask(image: Any) -> Any:
    """Threshold, open by 6 mm, keep the largest part, close by 4 mm, and fill each slice."""
    opening, closing = ([round(mm / step) for step in image.GetSpacing()[:2]] + [0] for mm in (6, 4))
    parts = _sitk().ConnectedComponent(_sitk().BinaryMorphologicalOpening(image > -500, opening))
    body = _sitk().BinaryMorphologicalClosing(_sitk().RelabelComponent(parts) == 1, closing)
    for index in range(body.GetDepth()):
        body[:, :, index] = _sitk().BinaryFillhole(body[:, :, index])
    return body


def itk_mask(folder: Path, out: Path) -> None:
    _sitk().WriteImage(threshold_mask(_sitk().ReadImage(folder / "pair" / "cbct.nii.gz")), out / "body.nii.gz")


def skimage_scores(folder: Path, out: Path) -> None:
    """MAE, and SSIM maps at the five scales of MS-SSIM, in float32."""
    from skimage.metrics import structural_similarity
    from skimage.transform import downscale_local_mean

    cbct, ct, body = (
        _sitk().GetArrayFromImage(_sitk().ReadImage(folder / name, _sitk().sitkFloat32))
        for name in ("pair/cbct.nii.gz", "truth.nii.gz", "body.nii.gz")
    )
    np.abs(cbct - ct)[body > 0].mean()
    padding = [(0, max(97 - count, 0)) for count in body.shape]
    pair = [np.pad((np.clip(each, -1024, 3071) + 1024) * body, padding, mode="edge") for each in (cbct, ct)]
    for _ in range(5):
        structural_similarity(*pair, data_range=4095, full=True)
        pair = [downscale_local_mean(each, 2) for each in pair]


def pymedphys_gamma(folder: Path, out: Path) -> float:
    """2%/2 mm. Of more than 100,000 points it gets that many at random, and its time is scaled."""
    import pydicom
    import pymedphys

    start = time.perf_counter()
    files = folder / "export" / "rt" / "rd.dcm", folder / "today.dcm"
    reference, evaluated = (pymedphys.dicom.zyx_and_dose_from_dataset(pydicom.dcmread(file)) for file in files)
    points = int((reference[1] >= 0.1 * reference[1].max()).sum())
    subset = min(points, GAMMA_POINTS)
    gamma = partial(pymedphys.gamma, *reference, *evaluated, 2, 2, lower_percent_dose_cutoff=10, max_gamma=2)
    gamma(random_subset=1)  # It compiles, which is not to be scaled.
    ready = time.perf_counter()
    gamma(random_subset=subset)
    return ready - start + (time.perf_counter() - ready) * points / subset


def dicompyler() -> Any:
    import pydicom

    import_module("pydicom.dicomio").read_file = pydicom.dcmread  # Version 0.5.6 imports what pydicom 3 has dropped.
    return import_module("dicompylercore.dvhcalc")


def dicompyler_dvh(folder: Path, out: Path) -> None:
    """At its defaults: one sample a dose voxel."""
    import pydicom

    structures, dose = (pydicom.dcmread(folder / "export" / "rt" / name) for name in ("rs.dcm", "rd.dcm"))
    for roi in structures.StructureSetROISequence:
        dicompyler().get_dvh(structures, dose, int(roi.ROINumber))


def pydicom_listing(folder: Path, out: Path) -> None:
    """Only the headers, grouped by series."""
    import pydicom

    series: dict[str, list] = {}
    for path in (folder / "archive").iterdir():
        header = pydicom.dcmread(path, stop_before_pixels=True)
        series.setdefault(header.SeriesInstanceUID, []).append((header.PatientID, header.ImagePositionPatient))


def itk_read_dicom(folder: Path, out: Path) -> None:
    _sitk().ReadImage(
        _sitk().ImageSeriesReader.GetGDCMSeriesFileNames(str(folder / "export" / "ct")), _sitk().sitkFloat32
    )


def itk_read_nifti(folder: Path, out: Path) -> None:
    _sitk().ReadImage(folder / "pair" / "cbct.nii.gz", _sitk().sitkFloat32)


def itk_read_mha(folder: Path, out: Path) -> None:
    _sitk().ReadImage(folder / "cbct.mha", _sitk().sitkFloat32)


def itk_write_nifti(folder: Path, out: Path) -> float:
    image, start = _sitk().ReadImage(folder / "pair" / "cbct.nii.gz"), time.perf_counter()
    _sitk().WriteImage(image, out / "image.nii.gz")
    return time.perf_counter() - start


def itk_write_dicom(folder: Path, out: Path) -> float:
    """As in SimpleITK's DicomSeriesFromArray example."""
    image, start = _sitk().ReadImage(folder / "pair" / "ct.nii.gz"), time.perf_counter()
    writer = _sitk().ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for number in range(image.GetDepth()):
        plane = image[:, :, number]
        plane.SetMetaData("0008|0060", "CT")
        plane.SetMetaData("0020|0032", "\\".join(map(str, image.TransformIndexToPhysicalPoint((0, 0, number)))))
        writer.SetFileName(str(out / f"{number}.dcm"))
        writer.Execute(plane)
    return time.perf_counter() - start
