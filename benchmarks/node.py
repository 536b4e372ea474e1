"""The node against `course` and dcmtk's `storescp`, under kills, and over 100 fractions. It needs Linux and dcmtk.

python benchmarks/node.py {exports,kills,rate,verdict,memory} OUT

The plans, their doses and the pelvis's CBCT are simulated. All traffic is on the loopback address.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

import cbct2ct
from cbct2ct.core.grids import matrix_of
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.series import Kind, Series
from cbct2ct.io.images import Scan, read_image
from common import cost_of, data_folder, unpack_dicom

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import dicom_files
import rt_files as rt
from clinic_export import UNITS, box_dose
from running_node import (
    LOOPBACK,
    NodeProcess,
    acknowledged,
    assert_same_results,
    dcmtk,
    files_in,
    free_port,
    listens,
    planning_system,
    send_shuffled,
    storescu,
    survive_kills,
    until,
)
from treated_course import Anatomy, TreatedPatient, weekday

PERSON = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyInstanceUID")


def scan_of(folder: Path, kind: Kind) -> Series:
    return next(one for one in read_contents(folder).series if one.kind == kind)


def person_of(scan: Series) -> dict:
    header = pydicom.dcmread(scan.files[0].path, stop_before_pixels=True)
    return {keyword: header.get(keyword) for keyword in PERSON}


def add_plan(folder: Path, isocentre: tuple[float, ...]) -> None:
    """Four square fields on a public CT and its own structure set."""
    ct, name = scan_of(folder, Kind.CT), folder.name
    sets = [pydicom.dcmread(one.files[0].path) for one in read_contents(folder).series if one.kind == "structure set"]
    own = next(one for one in sets if ct.uid in str(one.ReferencedFrameOfReferenceSequence[0]))
    beams = [rt.beam(angle, isocentre=isocentre, x=(-30, 30), y=(-30, 30)) for angle in (0, 90, 180, 270)]
    plan = rt.plan(beams, name=f"{name} rp", units=UNITS / 25)
    plan.ReferencedStructureSetSequence[0].ReferencedSOPInstanceUID = own.SOPInstanceUID
    plan.FractionGroupSequence[0].NumberOfFractionsPlanned = 25
    grid = rt.dose_image(lambda *_: 0, size=(130, 90, 40), spacing=(3, 3, 3), centre=isocentre)
    dose = rt.dose(box_dose(read_image(Scan.of_series(ct)), isocentre, grid), name=f"{name} rd", plan=f"{name} rp")
    for dataset in (plan, dose):
        dataset.update(dicom_files.item(**person_of(ct), FrameOfReferenceUID=ct.frame_uid))
        rt.saved(dataset, folder / f"{dataset.Modality}.dcm")


def add_day(folder: Path, ct: Series, cbct: sitk.Image, matrix: np.ndarray, number: int, date: str) -> list[Path]:
    """A REG that lists both scans' images, and then the CBCT's slices."""
    name = f"fx{number:03d}"  # Of one length, since UIDs come from the name joined to a number.
    slices = dicom_files.ct_slices(cbct, name=name, date=date, **person_of(ct))
    reg = dicom_files.registration(
        {name: matrix, "ct": np.eye(4)}, registered="ct", name=f"{name} reg", **person_of(ct)
    )
    reg.FrameOfReferenceUID = reg.RegistrationSequence[1].FrameOfReferenceUID = ct.frame_uid
    for side, uids in zip(
        reg.RegistrationSequence, ([one.SOPInstanceUID for one in slices], ct.instance_uids), strict=True
    ):
        side.ReferencedImageSequence = [dicom_files.item(ReferencedSOPInstanceUID=one) for one in uids]
    return dicom_files.save([reg, *slices], folder / name)


def pelvis(out: Path, days: int) -> tuple[list[Path], list[list[Path]]]:
    """The files of `pelvis_a`'s planning data, and of each day."""
    folder, cbct = unpack_dicom("pelvis_a_planning", out), data_folder() / "cases" / "pelvis_a" / "cbct.nii.gz"
    matrix = matrix_of(cbct2ct.register(cbct, folder, out / "fit", rigid=True).rigid)
    add_plan(folder, tuple(matrix[:3, 3]))
    planning, ct, image = files_in(folder), scan_of(folder, Kind.CT), read_image(cbct)
    return planning, [add_day(folder, ct, image, matrix, number, f"201306{10 + number}") for number in range(days)]


def exports(out: Path) -> None:
    pelvis(given := out / "exports", 2)
    shutil.rmtree(given / "fit")
    for name in ("abdomen", "catphan", "rt", "pelvis_b_planning"):
        unpack_dicom(name, given)
    grid = scan_of(given / "abdomen", Kind.CT).grid
    add_plan(
        given / "abdomen", tuple(np.add(grid.origin_mm, np.multiply(grid.size, grid.spacing_mm) * (0.5, 0.5, 0.6)))
    )
    files = [path for path in files_in(given) if path.suffix != ".csv"]
    with NodeProcess(out, quiet_seconds=10, wait_minutes=0.5) as node:
        subprocess.run([dcmtk("echoscu"), "-aec", "CBCT2CT", LOOPBACK, str(node.start().port)], check=True)
        sent = send_shuffled(node.port, files, 6, seed=1)
        print(f"{len(sent)} of {len(files)} objects were acknowledged, and {len(node.received())} are on disk")
        until(lambda: len(node.cases("done")) == 3 and node.cases("refused"), 900, pause=1)
        time.sleep(5)
        node.stop()
    for folder in (given / "abdomen", given / "pelvis_a_planning", *(given / "catphan").iterdir()):
        with suppress(cbct2ct.InputError):  # Without a planning CT, `course` writes nothing, and the node waits.
            cbct2ct.course(folder, out=out / "course")
    for one in node.cases():
        print(one["case"], one["state"], one["image_verdict"], one["plan_verdict"], one["waits_for"])
    print(f"{assert_same_results(node.out, out / 'course')} folders of cases and courses equal those of `course`")


def kills(out: Path) -> None:
    patient = TreatedPatient(out / "export", seed=7, pixel_mm=2.0)
    for number in (1, 2, 3):
        patient.treat(number, Anatomy(patient, number))
    cbct2ct.course(patient.folder, out=out / "course")
    for seed in (1, 2):
        count, sent, again = survive_kills(out / str(seed), files_in(patient.folder), 3, seed)
        assert_same_results(out / str(seed) / "node", out / "course")
        print(f"{count} kills: nothing lost, and the results of `course`. {sent} objects sent, {again} of them twice")


def rate(out: Path) -> None:
    files = [path for name in ("pelvis_a_planning", "pelvis_b_planning") for path in files_in(unpack_dicom(name, out))]
    megabytes = sum(path.stat().st_size for path in files) / 1e6

    def seconds(receiver: str, senders: int) -> float:
        shutil.rmtree(out / "got", ignore_errors=True)
        with NodeProcess(out / "got", "--verbose") as node:
            if receiver == "serve":
                node.start()
                until(lambda: "Starting the worker" in node.log.read_text())
            else:
                node.process = subprocess.Popen([dcmtk("storescp"), "--fork", "-od", out / "got", str(node.port)])
                until(lambda: listens(node.port))
            started = time.perf_counter()
            assert len(send_shuffled(node.port, files, senders)) == len(files)
            return time.perf_counter() - started

    print(f"{len(files)} objects, {megabytes:.0f} MB")
    for no_delay in ("", "1"):  # dcmtk's switch, which Debian's build leaves off.
        os.environ |= {"TCP_NODELAY": no_delay} if no_delay else {}
        for senders in (1, 4):
            ours, peer = (statistics.median(seconds(one, senders) for _ in range(3)) for one in ("serve", "storescp"))
            rates = f"serve {len(files) / ours:.0f} objects/s, storescp {len(files) / peer:.0f}"
            print(f"TCP_NODELAY={no_delay or 'unset'}, {senders} sender(s): {rates}; {peer / ours:.2f}x")


def seconds_to_verdict(node: NodeProcess, files: list[Path]) -> float:
    """From the end of the association to a worklist that links to the day's report."""
    link = re.compile(rf'href="cbct-{pydicom.dcmread(files[-1]).SeriesDate}-\w+/report.html"')
    assert len(acknowledged(storescu(node.port, files))) == len(files)
    started = time.perf_counter()
    until(lambda: link.search(node.worklist()), 300, pause=0.1)
    return time.perf_counter() - started


def verdict(out: Path) -> None:
    planning, days = pelvis(out, 4)
    with NodeProcess(out, "--verbose") as node:
        acknowledged(storescu(node.start().port, planning))
        until(lambda: "Waits for a CBCT" in node.worklist())
        ours, memory = [seconds_to_verdict(node, files) for files in days], memory_mb(node, "VmHWM")
    peer = []
    for files in (planning, *days):
        shutil.copytree(files[0].parent, out / "export" / files[0].parent.name, ignore=shutil.ignore_patterns("fx*"))
        if files is not planning:
            peer.append(cost_of("-m", "cbct2ct", "course", out / "export", "--out", out / "course").seconds)
    for name, seconds in ("From the last slice to the verdict", ours), ("The command course", peer):
        print(
            f"{name}: {seconds[0]:.1f} s on the first day, then {statistics.median(seconds[1:]):.1f}",
            np.round(seconds, 1),
        )
    print(f"Peak memory of the node and of its worker: {memory} MB")


def memory_mb(node: NodeProcess, key: str = "VmRSS") -> list[int]:
    states = [Path(f"/proc/{pid}/status").read_text() for pid in (node.process.pid, *node.workers())]
    return [round(int(re.search(rf"{key}:\s*(\d+)", one)[1]) * 1024 / 1e6) for one in states]


def memory(out: Path) -> None:
    patient = TreatedPatient(out / "made", seed=7, pixel_mm=2.0)
    patient.plan("", Anatomy(patient), 100)
    planning, ct = files_in(patient.folder), scan_of(patient.folder, Kind.CT)
    scans = [patient.treat(number, Anatomy(patient, number)) for number in range(1, 6)]
    to = [{"ae_title": "TPS", "address": LOOPBACK, "port": (port := free_port())}]
    with planning_system(port) as stored, NodeProcess(out, destinations=to) as node:
        acknowledged(storescu(node.start().port, planning))
        for number in range(1, 101):
            day = scans[number % 5]
            files = add_day(out, ct, day.cbct, matrix_of(day.cbct_to_ct), number, f"{weekday(number):%Y%m%d}")
            seconds = seconds_to_verdict(node, files)
            until(lambda: not node.queued())
            stored.clear()
            if number in (1, 2, 5) or number % 10 == 0:
                now, peak = memory_mb(node), memory_mb(node, "VmHWM")
                print(f"Fraction {number}: {seconds:.1f} s; node and worker {now} MB, at their peak {peak}", flush=True)
        assert len(node.cases("done")) == 100 and "100 of 100 fractions" in node.worklist()


if __name__ == "__main__":
    parser, jobs = argparse.ArgumentParser(description=__doc__), (exports, kills, rate, verdict, memory)
    parser.add_argument("job", choices=[job.__name__ for job in jobs])
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    given.out.mkdir(parents=True)
    next(job for job in jobs if job.__name__ == given.job)(given.out.resolve())
