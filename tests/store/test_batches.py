import csv
import errno
import json
import threading
import time

import numpy as np
import pytest
import SimpleITK as sitk
from rich.console import Console

from cbct2ct.cases.find import find_cases
from cbct2ct.errors import InputError
from cbct2ct.store.batch import Batch
from cbct2ct.store.results import ConversionResult
from cbct2ct.workflows.convert import convert
from forked import Forked, forked_torchrun
from small_jobs import COARSE, as_options, constant_bundle, marked_scan, voxels


def write_scans(folder, names):
    for seed, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        sitk.WriteImage(marked_scan((4.0, 4.0, 4.0), slices=4, seed=seed)[0], folder / name / "cbct.nii.gz")
    return folder


def summary(out):
    rows = csv.DictReader((out / "summary.csv").read_text(encoding="utf-8-sig").splitlines())
    return {row["case"]: row["status"] for row in rows}


def test_bad_cases_fail_alone_with_clear_errors(cli, identity, tmp_path):
    scans = write_scans(tmp_path / "in", ["A", "blank", "cut", "nan", "noise", "Z"])
    image = sitk.ReadImage(scans / "A" / "cbct.nii.gz")
    sitk.WriteImage(image * 0 - 1000, scans / "blank" / "cbct.nii.gz")
    image[5, 5, 1] = float("nan")
    sitk.WriteImage(image, scans / "nan" / "cbct.nii.gz")
    (scans / "cut" / "cbct.nii.gz").write_bytes((scans / "A" / "cbct.nii.gz").read_bytes()[:3000])
    (scans / "noise" / "cbct.nii.gz").write_bytes(np.random.default_rng(0).bytes(3000))
    result = cli("convert", scans, "--bundle", identity, "--out", tmp_path / "out")
    assert result.status == 1 and "4 of 6 cases failed" in result.err and "Unexpected" not in result.err
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"A", "Z", "summary.csv", ".refused", ".lock"}
    assert [name for name, status in summary(tmp_path / "out").items() if status == "done"] == ["A", "Z"]
    assert not np.array_equal(*(voxels(tmp_path / "out" / name / "sct.nii.gz") for name in "AZ"))
    lone = cli("convert", scans / "cut" / "cbct.nii.gz", "--bundle", identity, "--out", tmp_path / "out")
    assert lone.status == 2 and "Error: cut: " in lone.err


def test_a_rerun_redoes_only_what_changed_and_loses_nothing(identity, tmp_path):
    scans, out = write_scans(tmp_path / "in", "ABC"), tmp_path / "out"

    def statuses(bundle=identity, **options):
        return "".join(outcome.status[0] for outcome in convert(scans, bundle=bundle, out=out, **options))

    assert statuses() == "ddd" and statuses() == "sss"
    old = voxels(out / "A" / "sct.nii.gz")
    (scans / "A" / "cbct.nii.gz").write_bytes((scans / "B" / "cbct.nii.gz").read_bytes())
    (out / "C" / "report.html").unlink()
    assert statuses() == "dsd"
    assert np.array_equal(voxels(out / ".replaced" / "A-1" / "sct.nii.gz"), old)
    assert statuses(overwrite=True) == "ddd" and len(list((out / ".replaced").iterdir())) == 2
    assert statuses(overrides={"mask_closing_mm": 1.0}) == "ddd"
    assert statuses(constant_bundle(tmp_path / "other", 5), overrides={"mask_closing_mm": 1.0}) == "ddd"
    (scans / "B" / "cbct.nii.gz").write_bytes(b"broken")
    assert statuses() == "dfd" and not (out / "B").exists()


@pytest.mark.parametrize("foreign", ["B/notes.txt", "B/result.json", "summary.csv"])
def test_other_peoples_files_are_never_touched(cli, identity, tmp_path, foreign):
    scans, path = write_scans(tmp_path / "in", "AB"), tmp_path / "out" / foreign
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    result = cli("convert", scans, "--bundle", identity, "--out", tmp_path / "out", "--overwrite")
    assert result.status == 2 and ("did not write" in result.err or "not written by" in result.err)
    assert path.read_text() == "{}" and not (tmp_path / "out" / "A").exists()


def test_overwrite_keeps_what_a_user_added(identity, tmp_path):
    scans, out = write_scans(tmp_path / "in", "A"), tmp_path / "out"
    convert(scans, bundle=identity, out=out)
    (out / "A" / "contours.dcm").write_text("an hour's work")
    convert(scans, bundle=identity, out=out, overwrite=True)
    assert (out / ".replaced" / "A-1" / "contours.dcm").read_text() == "an hour's work"


def test_another_scan_of_the_same_name_does_not_take_over_a_result(identity, tmp_path):
    scans, out = write_scans(tmp_path / "in", ["p1/day1", "p2/day1"]), tmp_path / "out"
    convert(scans / "p1", bundle=identity, out=out)
    first = voxels(out / "day1" / "sct.nii.gz")
    (outcome,) = convert(scans / "p2", bundle=identity, out=out)
    assert "another scan of this name" in outcome.message and np.array_equal(voxels(out / "day1" / "sct.nii.gz"), first)
    assert convert((scans / "p1").rename(scans / "moved"), bundle=identity, out=out)[0].status == "skipped"
    assert convert(scans / "p2", bundle=identity, out=out, overwrite=True)[0].status == "done"


def test_a_refused_scan_loses_its_result_and_an_unreachable_one_does_not(identity, tmp_path):
    scans, out, manifest = write_scans(tmp_path / "in", "AB"), tmp_path / "out", tmp_path / "in" / "m.csv"
    convert(scans, bundle=identity, out=out)
    manifest.write_text("case,cbct,mask\nA,A/cbct.nii.gz,missing.nii\nB,B/cbct.nii.gz,\n")
    (scans / "B" / "cbct.nii.gz").unlink()
    assert [outcome.status for outcome in convert(manifest, bundle=identity, out=out)] == ["failed", "failed"]
    assert not (out / "A").exists() and (out / "B" / "sct.nii.gz").exists()


def test_an_output_never_replaces_its_input(cli, identity, tmp_path):
    scans = write_scans(tmp_path / "in", "A")
    assert "would replace the input" in cli("convert", scans, "--bundle", identity, "--out", scans, "--overwrite").err
    assert "is a file" in cli("convert", scans, "--bundle", identity, "--out", scans / "A" / "cbct.nii.gz").err


def test_an_output_inside_the_input_is_not_read_as_scans(identity, tmp_path):
    scans = write_scans(tmp_path, "AB")
    for status in ("done", "skipped"):
        outcomes = convert(scans, bundle=identity, out=scans / "out")
        assert [(outcome.case, outcome.status) for outcome in outcomes] == [("A", status), ("B", status)]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "free disk space"),
        (MemoryError(), "memory ran out"),
        (KeyError("x"), "Unexpected KeyError"),
    ],
)
def test_a_failure_while_writing_leaves_nothing(cli, identity, tmp_path, monkeypatch, error, message):
    def fail(*_):
        raise error

    monkeypatch.setattr("cbct2ct.conversion.writer.write_text", fail)
    result = cli("convert", write_scans(tmp_path / "in", "A"), "--bundle", identity, "--out", tmp_path / "out")
    assert result.status == 1 and message in result.err
    assert {path.name for path in (tmp_path / "out").iterdir()} == {".lock", "summary.csv"}


def test_the_next_case_loads_while_this_one_computes(tmp_path):
    cases = find_cases(write_scans(tmp_path / "in", "ABC"), need_ct=False)
    batch, ahead = Batch(cases, tmp_path / "out", ConversionResult, settings={}), []
    loaded = [threading.Event() for _ in cases]

    def write(*_):
        ahead.extend([loaded[1].wait(30), loaded[2].is_set()])
        return ConversionResult(case="A", checks=[])

    assert batch.finish(next(batch.jobs(lambda index: loaded[index].set())), write).status == "done"
    assert ahead == [True, False]


def test_nothing_loads_beside_a_large_case(tmp_path):
    cases = find_cases(write_scans(tmp_path / "in", "ABCD"), need_ct=False)
    batch, started = Batch(cases, tmp_path / "out", ConversionResult, settings={}), []

    def load(index):
        started.append(index)
        if index == 2:
            raise InputError("It cannot be read.")
        return index

    jobs = batch.jobs(load, is_large=lambda index: index == 0)
    assert next(jobs).loading.result() == 0 and not threading.Event().wait(0.1) and started == [0]
    assert [job.case.name for job in jobs] == ["B", "C", "D"] and started == [0, 1, 2, 3]


def test_a_killed_batch_leaves_only_whole_cases_and_the_rerun_finishes(identity, tmp_path):
    names, out = [f"c{number:02d}" for number in range(16)], tmp_path / "out"
    process = Forked("cbct2ct", "convert", write_scans(tmp_path / "in", names), "--bundle", identity, "--out", out)
    while process.poll() is None and not ((out / "c01").exists() and list(out.glob(".partial-*/sct.nii.gz"))):
        time.sleep(0.001)
    process.kill()
    process.communicate()
    whole = sorted(path.name for path in out.glob("c*"))
    assert 2 <= len(whole) < len(names)
    outcomes = convert(tmp_path / "in", bundle=identity, out=out)
    assert [outcome.case for outcome in outcomes if outcome.status == "skipped"] == whole
    assert sorted(path.name for path in out.iterdir()) == [".lock", *names, "summary.csv"]


def test_torchrun_shards_prepare_and_convert(identity, manifest, prepared, tmp_path):
    def torchrun(*arguments):
        return forked_torchrun("--nproc-per-node", 2, "-m", *arguments)

    torchrun(
        "cbct2ct", "prepare", manifest, "--bundle", "cervical_pelvis", "--out", tmp_path / "p", *as_options(COARSE)
    )
    assert json.loads((tmp_path / "p" / "datalist.json").read_text()) == json.loads(
        (prepared / "datalist.json").read_text()
    )
    out, err = torchrun(
        "cbct2ct",
        "convert",
        write_scans(tmp_path / "in", "ABC"),
        "--bundle",
        identity,
        "--out",
        tmp_path / "c",
        "--json",
    )
    assert [row["case"] for row in json.loads(out)] == ["A", "B", "C"] and err.count(": done") == 3
    assert summary(tmp_path / "c") == dict.fromkeys("ABC", "done")


def test_a_terminal_gets_a_progress_bar(cli, identity, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("cbct2ct.cli.console.messages", Console(stderr=True, force_terminal=True))
    assert (
        "2/2" in cli("convert", write_scans(tmp_path / "in", "AB"), "--bundle", identity, "--out", tmp_path / "out").err
    )
