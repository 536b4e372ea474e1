"""Reading and writing scans, each against SimpleITK in the same run, and `inspect` on 10,000 files.

CBCT2CT_DATA=... python benchmarks/dicom_reading.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pydicom
import SimpleITK as sitk

from cbct2ct.io.cases import find_images
from cbct2ct.io.dicom.writer import write_ct_series
from cbct2ct.io.images import read_image, write_image
from cbct2ct.io.site import Site
from common import data_folder, unpack_dicom

REPEATS = 3
SERIES, SLICES = 100, 100


def best_seconds(job: Callable[[int], object]) -> float:
    seconds = []
    for repeat in range(REPEATS):
        start = time.perf_counter()
        job(repeat)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def compare(name: str, ours: Callable[[int], object], peer: Callable[[int], object]) -> None:
    ours_s, peer_s = best_seconds(ours), best_seconds(peer)
    print(f"{name:<44} cbct2ct {ours_s:5.2f} s   SimpleITK {peer_s:5.2f} s   {peer_s / ours_s:4.1f} times as fast")


def read_with_itk(folder: Path) -> sitk.Image:
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)


def write_with_itk(image: sitk.Image, folder: Path) -> None:
    """As in SimpleITK's DicomSeriesFromArray example."""
    folder.mkdir()
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    stored = sitk.Cast(sitk.Round(image), sitk.sitkInt16)
    for number in range(image.GetDepth()):
        plane = stored[:, :, number]
        plane.SetMetaData("0008|0060", "CT")
        plane.SetMetaData("0020|0032", "\\".join(map(str, image.TransformIndexToPhysicalPoint((0, 0, number)))))
        writer.SetFileName(str(folder / f"{number}.dcm"))
        writer.Execute(plane)


def write_big_export(template: Path, folder: Path) -> None:
    """A real header with each file's own UID and position, over 64x64 pixels to spare the disk."""
    dataset = pydicom.dcmread(template)
    dataset.set_pixel_data(dataset.pixel_array[::8, ::8].copy(), "MONOCHROME2", 16)
    dataset.PatientID, dataset.SeriesInstanceUID, dataset.SOPInstanceUID = "#ID#", "1.2.3.99999999", "1.2.4.88888888"
    dataset.ImagePositionPatient, dataset.SeriesDescription = [0, 0, "77777777"], "CBCT"
    dataset.ManufacturerModelName = "TrueBeam"
    dataset.save_as(folder.with_suffix(".dcm"))
    content = folder.with_suffix(".dcm").read_bytes()
    folder.mkdir()
    for number in range(SERIES * SLICES):
        series, position = divmod(number, SLICES)
        file = content.replace(b"#ID#", b"%04d" % (series // 5)).replace(b"99999999", b"1%07d" % series)
        file = file.replace(b"88888888", b"1%07d" % number).replace(b"77777777", b"%08d" % (3 * position))
        (folder / f"{number}.dcm").write_bytes(file)


def main(data: Path, scratch: Path) -> None:
    folder = unpack_dicom("pelvis_a_planning", scratch)
    (scan,) = find_images(folder).values()
    ct, cbct = read_image(scan), read_image(data / "cases" / "pelvis_b" / "cbct.nii.gz")
    compare(
        "Read 163 DICOM slices, file search included", lambda _: read_image(folder), lambda _: read_with_itk(folder)
    )
    compare(
        "Write 163 DICOM slices",
        lambda n: write_ct_series(ct, scratch / f"ours{n}", source=scan, weights_sha256="0" * 64, site=Site()),
        lambda n: write_with_itk(ct, scratch / f"peer{n}"),
    )
    nifti, mha = scratch / "a.nii.gz", scratch / "a.mha"
    compare("Write 512x512x62 .nii.gz", lambda _: write_image(cbct, nifti), lambda _: sitk.WriteImage(cbct, nifti))
    compare("Read it", lambda _: read_image(nifti), lambda _: sitk.ReadImage(nifti, sitk.sitkFloat32))
    sitk.WriteImage(cbct, mha, useCompression=True)
    compare("Read it as compressed .mha", lambda _: read_image(mha), lambda _: sitk.ReadImage(mha, sitk.sitkFloat32))

    write_big_export(Path(scan.series.files[0].path), scratch / "export")
    start = time.perf_counter()
    command = [sys.executable, "-m", "cbct2ct", "inspect", scratch / "export"]
    summary = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1]
    wall_s = time.perf_counter() - start
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"inspect, {SERIES * SLICES:,} files, start-up included: {wall_s:.1f} s ({cpu_s:.1f} s of CPU)")
    print(f"  {summary}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(data_folder(), Path(temporary))
