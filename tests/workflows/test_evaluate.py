import csv
import json
import re

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.store.results import ConversionResult
from cbct2ct.workflows.evaluate import evaluate

Z, Y, X = np.ogrid[:12, :40, :48]
BODY = np.broadcast_to(((Y - 20) / 14) ** 2 + ((X - 24) / 19) ** 2 < 1, (12, 40, 48))
CT = np.where(BODY, np.where((abs(Y - 20) < 3) & (abs(X - 32) < 3), 800, 20), -1000)
# Case: patient, scanner, split, and the synthetic CT's error in HU.
CASES = {
    "a1": ("patient-A", "Varian", "test", 10),
    "a2": ("patient-A", "Varian", "test", 20),
    "b": ("patient-B", "Elekta", "test", 60),
    "v": ("patient-V", "Varian", "val", 5),
    "t": ("patient-T", "Varian", "train", 1),
}


def save(path, values, orientation="LPS"):
    image = sitk.GetImageFromArray(np.asarray(values, np.float32))
    image.SetSpacing((5, 5, 6))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), path)
    return path


def convert(folder, error_hu, source=None):
    save(folder / "sct.nii.gz", CT + error_hu * BODY)
    ConversionResult(case=folder.name, checks=[], input=source and str(source)).write(folder)
    return folder / "sct.nii.gz"


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def ct(tmp_path):
    return save(tmp_path / "ct.nii.gz", CT)


@pytest.fixture
def cohort(tmp_path):
    """`prepared` and `manifest.csv` hold the references; the runs `first` and `second` differ by 5 HU."""
    datalist = {"format_version": 1, "training": [], "validation": [], "testing": []}
    lines = ["case,patient,scanner,split,cbct,ct,mask"]
    for case, (patient, scanner, split, error_hu) in CASES.items():
        files = {name: f"{case}/{name}.nii.gz" for name in ("cbct", "ct", "mask")}
        for file, values in zip(files.values(), (CT - 100 * BODY, CT, BODY), strict=True):
            save(tmp_path / "prepared" / file, values)
        entry = {"case": case, "patient": patient, "scanner": scanner, "simulated": True}
        entry |= {f"reference_{name}": file for name, file in files.items()}
        datalist[{"test": "testing", "val": "validation", "train": "training"}[split]].append(entry)
        lines.append(",".join([case, patient, scanner, split, *(f"prepared/{file}" for file in files.values())]))
        convert(tmp_path / "first" / case, error_hu, save(tmp_path / "raw" / f"{case}.mha", CT - 100 * BODY, "RAS"))
        convert(tmp_path / "second" / case, error_hu + 5)
    (tmp_path / "prepared" / "datalist.json").write_text(json.dumps(datalist))
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    convert(tmp_path / "first" / ".partial-c", 999)
    return tmp_path


def test_one_case_in_another_axis_order(cli, tmp_path, ct):
    sct = save(tmp_path / "out.mha", CT + np.where(CT > 500, -50, 0), "IRA")
    mask = save(tmp_path / "mask.nrrd", 3 * BODY, "RAS")
    done = cli("evaluate", sct, ct, "--mask", mask, "--json")
    result = strict_json(done.out)
    share = (CT > 500).sum() / BODY.sum()
    assert (done.status, result["convention"], result["cbct"]) == (0, "synthrad2025", None)
    assert (result["mae_hu"], result["bias_hu"]) == pytest.approx((50 * share, -50 * share))
    assert result["by_tissue"]["Synthetic CT"]["dense_bone"]["mae_hu"]["mean"] == 50
    assert "--cbct" in done.err


def test_identical_images_give_valid_json_and_a_report(cli, tmp_path, ct):
    result = strict_json(cli("evaluate", ct, ct, "--cbct", ct, "--json", "--out", tmp_path / "out").out)
    assert [result[key] for key in ("mae_hu", "rmse_hu", "psnr_db", "ssim", "ms_ssim")] == [0, 0, None, 1, 1]
    assert strict_json((tmp_path / "out" / "evaluation.json").read_text()) == result


def test_slices_are_axial_however_the_ct_is_stored(tmp_path, ct):
    sct = save(tmp_path / "out.nii.gz", CT + 10 * Z + X)
    stored = [evaluate(sct, path, convention="cervical_paper") for path in (ct, save(tmp_path / "2.mha", CT, "SAL"))]
    for metric in "mae_hu", "psnr_db", "ssim":
        assert stored[1].summary()[metric].mean == pytest.approx(stored[0].summary()[metric].mean, rel=1e-4)


def test_the_converted_cbct_is_found_and_limits_the_default_mask(tmp_path, ct):
    fov_mask = (Z > 2) & ((Y - 20) ** 2 + (X - 24) ** 2 < 16**2)
    noise = np.random.default_rng(0).normal(0, 1, CT.shape)
    sct = convert(
        tmp_path / "run" / "a", 0, save(tmp_path / "cbct.nii.gz", np.where(fov_mask, CT - 100 + noise, -2000))
    )
    save(sct, np.where(fov_mask, CT + 7, -1000))
    for path in sct, sct.parent, sct.parent.parent:
        scores = evaluate(path, ct).cases[0].scores
        assert (scores["Synthetic CT"].mae_hu, scores["CBCT"].mae_hu) == pytest.approx((7, 100), abs=0.1)


@pytest.mark.parametrize("reference", ["prepared", "manifest.csv"])
def test_a_cohort_is_its_test_cases_worst_first(cli, cohort, reference):
    convert(cohort / "first" / "stranger", 0)
    done = cli("evaluate", cohort / "first", cohort / reference, "--against", cohort / "second", "--json")
    result = strict_json(done.out)
    assert (done.status, result["mae_hu"], result["cbct"]["mae_hu"], result["split"]) == (0, 30, 100, "test")
    assert [case["case"] for case in result["cases"]] == ["b", "a2", "a1"]
    assert list(result["skipped"]) == ["stranger", "t", "v"] and "no such case: stranger" in done.err
    assert result["by_scanner"]["Varian"]["second"]["mae_hu"]["mean"] == 20
    tests = {(t["image"], t["baseline"]): t for t in result["paired_tests"] if t["metric"] == "mae_hu"}
    assert (tests["first", "CBCT"]["patients"], tests["first", "CBCT"]["difference"]) == (2, -62.5)
    assert tests["first", "second"]["difference"] == -5
    assert "patient-" not in done.out + done.err


def test_case_folders_serve_as_the_reference(cohort):
    for name, values in {"cbct": CT - 100 * BODY, "ct": CT, "mask": BODY}.items():
        save(cohort / "folders" / "b" / f"{name}.mha", values)
    evaluation = evaluate(cohort / "first", cohort / "folders")
    assert (evaluation.values("Synthetic CT", "mae_hu"), evaluation.values("CBCT", "mae_hu")) == ([60], [100])


def test_printed_tables_name_the_convention_and_say_simulated(cli, cohort):
    done = cli("evaluate", cohort / "first", cohort / "prepared", "--convention", "synthrad2023")
    assert "(synthrad2023, simulated)" in done.out and "30.0 ± 26.5" in done.out and "70.0%" in done.out
    assert "Cases: 3. Split: test. Mask: as given." in done.out


def test_cases_that_the_model_has_seen_are_never_scored_in_silence(cohort):
    notes = " ".join(evaluate(cohort / "first", cohort / "prepared", split="all").notes)
    assert "1 of 5 cases are of patients in the training split" in notes and "1 of 5 cases are validation" in notes
    manifest = cohort / "manifest.csv"
    manifest.write_text(re.sub(",(split|test|val|train),", ",", manifest.read_text()))
    notes = " ".join(evaluate(cohort / "first", manifest).notes)
    assert "5 of 5 cases have no split" in notes and "not marked as aligned" in notes
    with pytest.raises(InputError, match=r"has no test case. Choose with --split from: all"):
        evaluate(cohort / "first", manifest, split="test")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "second/b/sct.nii.gz").unlink(), "Convert this case"),
        (lambda root: save(root / "first/b/sct.nii.gz", CT[1:]), "not on the grid"),
        (lambda root: (root / "first/b/sct.nii.gz").write_bytes(b"junk"), "sct.nii.gz"),
        (lambda root: save(root / "first/b/sct.nii.gz", CT).with_name("result.json").write_text("[1"), "damaged"),
        (lambda root: save(root / "raw/b.mha", CT[..., ::-1]), "made from another CBCT"),
        (lambda root: save(root / "prepared/b/mask.nii.gz", BODY * 0), "mask is empty"),
    ],
)
def test_a_bad_case_is_named_and_left_out_of_every_run(cli, cohort, damage, message):
    damage(cohort)
    done = cli("evaluate", cohort / "first", cohort / "prepared", "--against", cohort / "second", "--json")
    result = strict_json(done.out)
    assert (done.status, result["mae_hu"], result["summary"]["second"]["mae_hu"]["mean"]) == (1, 15, 20)
    assert message in result["failed"]["b"] and message in done.err


def test_a_cohort_whose_cases_all_fail_still_reports(cli, cohort):
    (cohort / "first/v/sct.nii.gz").unlink()
    done = cli("evaluate", cohort / "first", cohort / "prepared", "--split", "val", "--json", "--out", cohort / "out")
    assert (done.status, strict_json(done.out)["mae_hu"]) == (1, None)
    assert "none of the figures" in (cohort / "out/report.html").read_text()
    assert "Convert this case" in rows(cohort / "out/cases.csv")[0]["problem"]


def test_the_written_files(cohort):
    runs, out = {"=$\\x$<i>": cohort / "first", "_other": cohort / "second"}, cohort / "out"
    evaluate(runs, cohort / "prepared", out=out, title="<i>Demo", introduction="<i>Generated")
    page = (out / "report.html").read_text()
    assert "<i>" not in page and "&lt;i&gt;Demo" in page and "&lt;i&gt;Generated" in page
    assert re.findall(r"<strong>([\d.]+) HU", page) == ["100.0", "30.0", "35.0"]
    assert re.findall(r"<h3>(\w+) <span", page) == ["b", "a2", "a1"]
    assert "3 of 3 cases are simulated" in page and page.count("not a medical device") == 1
    assert set(re.findall(r'src="(.{14})', page)) == {"data:image/png"}
    assert [(row["image"], row["mae_hu"]) for row in rows(out / "cases.csv")[:2]] == [
        ("CBCT", "100.0"),
        ("'=$\\x$<i>", "60.0"),
    ]
    for name in "cases.csv", "summary.csv", "paired_tests.csv":
        assert {(row["convention"], row["simulated"]) for row in rows(out / name)} == {("synthrad2025", "True")}
    evaluate(runs, cohort / "prepared", out=out, html=False)
    assert not (out / "report.html").exists()


def test_runs_are_named_by_as_much_of_their_paths_as_differs(tmp_path, ct):
    runs = [convert(tmp_path / name / "a", 0) for name in ("x", "y")]
    assert evaluate(runs, ct).runs == ["x/a/sct.nii.gz", "y/a/sct.nii.gz"]
    with pytest.raises(InputError, match="call none of them CBCT"):
        evaluate({"CBCT": ct}, ct)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere prepared", "nowhere does not exist"),
        ("first prepared --split testing", "no split 'testing'"),
        ("first prepared --mask prepared/b/mask.nii.gz", "are for one case"),
        ("first prepared --against first", "each run once"),
        ("first prepared --out manifest.csv", "is a file"),
        ("first prepared --out odd", "summary.csv, which no evaluation wrote"),
        ("odd prepared", "No converted case has the name"),
        ("raw prepared", "holds no <case>/sct.nii.gz"),
        ("first prepared/b/ct.nii.gz", "holds 5 cases, but one CT"),
        ("first/b prepared/b/ct.nii.gz --split test", "Leave it out for one case"),
        ("first/b odd/short.mha", "not on the grid of the CT"),
    ],
)
def test_a_wrong_call_is_refused(cli, cohort, monkeypatch, arguments, message):
    monkeypatch.chdir(cohort)
    convert(cohort / "odd" / "stranger", 0)
    save(cohort / "odd" / "short.mha", CT[1:])
    (cohort / "odd" / "summary.csv").write_text("a batch's own")
    done = cli("evaluate", *arguments.split())
    assert (done.status, done.out) == (2, "") and message in done.err
