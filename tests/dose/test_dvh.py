import csv
import json

import numpy as np
import pytest
import SimpleITK as sitk

import cbct2ct
import rt_files as rt
from cbct2ct.core.radiotherapy import is_target
from cbct2ct.dose.analysis.dvh import metric_key
from cbct2ct.dose.analysis.matching import Landmark, matched
from cbct2ct.dose.regions import contour_region
from cbct2ct.errors import InputError
from structure_files import ellipse, structure_set

RAMP = rt.dose_image(lambda x, y, z: 40 + x, spacing=(3.0, 3.0, 3.0))


def square(z, low, high):
    return np.array([(low, -10, z), (high, -10, z), (high, 10, z), (low, 10, z)])


def figures(cli, *arguments):
    result = cli("dvh", *arguments, "--json")
    assert result.status == 0, result.err
    return {row["name"]: row for row in json.loads(result.out)}


@pytest.fixture
def files(tmp_path):
    planes = np.arange(-9.0, 10, 2)
    structures = [
        ("=box", "PTV", [square(z, -10, 10) for z in planes]),
        ("ring", "ORGAN", [ellipse(z, radius) for z in planes for radius in (10, 6)]),
        ("ball", "ORGAN", [ellipse(z, np.sqrt(100 - z**2)) for z in planes]),
        ("half out", "ORGAN", [square(z, 36.5, 56.5) for z in planes]),
        ("far", "ORGAN", [square(z, 300, 310) for z in planes]),
        ("one plane", "ORGAN", [square(1, -10, 10)]),
        ("two clips", "ORGAN", [square(z, -10, 10) for z in (-9, 9)]),
        ("point", "MARKER", [np.zeros((1, 3))]),
    ]
    return rt.saved(rt.dose(RAMP), tmp_path / "rd"), rt.saved(structure_set(structures, frame="ct"), tmp_path / "rs")


def test_shapes_in_a_ramp_have_their_known_figures(cli, files, tmp_path):
    found = figures(cli, *files, "--metric", "V45Gy,V45Gy_cc", "--metric", "D2cc", "--curves", tmp_path / "c.csv")
    box = {"volume_cc": 8, "dmean_gy": 40, "d95_gy": 31, "d5_gy": 49, "dmax_gy": 50, "dmin_gy": 30, "d2cc_gy": 45}
    assert {key: found["=box"][key] for key in box} == pytest.approx(box, abs=0.13)
    assert (found["=box"]["v45gy_percent"], found["=box"]["v45gy_cc"]) == pytest.approx((25, 2), rel=0.025)
    assert found["ring"]["volume_cc"] == pytest.approx(np.pi * 64 * 0.02, rel=0.01)
    assert found["ball"]["volume_cc"] == pytest.approx(4 / 3 * np.pi, rel=0.03)
    assert found["one plane"]["volume_cc"] == pytest.approx(0.8, rel=0.01) and found["one plane"]["d2cc_gy"] is None
    assert found["two clips"]["volume_cc"] == pytest.approx(1.6, rel=0.01)
    assert found["half out"]["in_grid_percent"] == pytest.approx(50, abs=1)
    assert (found["far"]["in_grid_percent"], found["far"]["dmean_gy"]) == (0, None) and "point" not in found
    curve = [row for row in csv.DictReader((tmp_path / "c.csv").open()) if row["name"] == "'=box"]
    gy, percent = (np.array([row[key] for row in curve], float) for key in ("dose_gy", "volume_percent"))
    assert np.abs(percent - np.clip((50 - gy) * 5, 0, 100)).max() < 1
    messages = cli("dvh", *files).err
    assert "2 structure(s) reach beyond" in messages and "1 structure(s) without a volume" in messages


def test_masks_on_their_own_grids_and_label_maps(cli, tmp_path):
    box = rt.dose_image(
        lambda x, y, z: (abs(x) < 8) * (abs(y) < 8) * (abs(z) < 8), size=(20, 20, 20), spacing=(4, 4, 4)
    )
    halves = box * rt.dose_image(lambda x, y, z: 1 + (x > 0), size=(20, 20, 20), spacing=(4, 4, 4))
    for name, image in {
        "dose": RAMP,
        "box": sitk.DICOMOrient(box * 255, "RAI"),
        "half": halves,
        "empty": box * 0,
    }.items():
        sitk.WriteImage(image, tmp_path / f"{name}.nii.gz")
    found = figures(cli, tmp_path / "dose.nii.gz", tmp_path)
    assert {name: row["dmean_gy"] for name, row in found.items()} == {"box": 40, "half 1": 36, "half 2": 44}
    assert (found["box"]["volume_cc"], found["box"]["d95_gy"]) == pytest.approx((4.096, 32.8), abs=0.1)
    assert "holds no mask" in cli("dvh", tmp_path / "dose.nii.gz", tmp_path / "empty.nii.gz").err


def test_of_several_sets_the_plans_own_is_used(cli, files, tmp_path):
    rt.saved(structure_set([("other", "ORGAN", [square(0, 0, 5)])], frame="ct", name="second"), tmp_path / "rs2")
    assert "2 structure sets" in cli("dvh", files[0], tmp_path).err
    rt.saved(rt.plan([rt.beam()]), tmp_path / "rp")
    assert "ring" in figures(cli, tmp_path, tmp_path)


def test_what_does_not_belong_together_is_refused(cli, files, tmp_path):
    for dataset, place, message in [
        (rt.dose(RAMP, frame="cbct"), 0, "different frames"),
        (rt.dose(RAMP, frames=[3]), 0, "one plane"),
        (rt.dose(RAMP, ImagePositionPatient=[0, 0, 900]), 0, "No structure lies in"),
        (structure_set([("iso", "ISOCENTER", [np.zeros((1, 3))])]), 1, "no closed contours"),
    ]:
        arguments = list(files)
        arguments[place] = rt.saved(dataset, tmp_path / "other")
        result = cli("dvh", *arguments)
        assert result.status == 2 and message in result.err


def test_figures_as_people_type_them():
    typed = ["d 95 %", "D0.03cc", "V20", "v20gy[cc]", "DMean", "V20Gy%"]
    assert list(map(metric_key, typed)) == [
        "d95_gy",
        "d0.03cc_gy",
        "v20gy_percent",
        "v20gy_cc",
        "dmean_gy",
        "v20gy_percent",
    ]
    for wrong in ("V95%", "D120", "median"):
        with pytest.raises(InputError, match="not a known figure"):
            metric_key(wrong)


def test_targets_by_type_or_name():
    assert all(map(is_target, ["PTV70", "ctv_n", "HR-CTV", "zPTV opt", "1_GTV", "IGTV"])) and is_target("Bed", "CTV")
    assert not any(map(is_target, ["Rectum-PTV", "Ring PTV", "Parotid"]))


def test_a_cohort_is_compared_as_in_the_paper(cli, files, tmp_path):
    for name, factor in {"a": 1.01, "b": 0.9}.items():
        rt.saved(rt.dose(RAMP * factor, name=name), tmp_path / name)
    rows = ["Cohort", "Case;CT dose;sCT dose;Structures", "<i>;rd;a;rs", "", "b;rd;b;rs", "c;rd;missing;rs"]
    (tmp_path / "cohort.csv").write_text("\n".join(rows))
    result = cli("compare-dose", tmp_path / "cohort.csv", "--out", tmp_path / "out")
    record = json.loads((tmp_path / "out" / "dose_comparison.json").read_text())
    assert result.status == 1 and list(record["failed"]) == ["c"] and "Mean ± SD" in result.out
    worst, best = record["cases"]
    assert (worst["case"], best["gamma"][0]["pass_percent"]) == ("b", 100) and worst["gamma"][0]["pass_percent"] < 70
    found = {(row["name"], row["figure"]): row["difference_percent"] for row in worst["structures"]}
    assert [found["=box", "D95"], found["=box", "D2"], found["ring", "D50"], found["ring", "Dmax"]] == pytest.approx(
        [-10] * 4, abs=0.02
    )
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<i>" not in page and page.count("data:image/png") == 8 and "half out (50" in page and "<polyline" in page
    assert "not empty" in cli("compare-dose", tmp_path / "cohort.csv", "--out", tmp_path / "out").err


def test_one_patient_with_the_synthetic_cts_own_structures(cli, files, tmp_path):
    moved = [("=BOX", "PTV", [square(z, -5, 15) for z in np.arange(-9.0, 10, 2)])]
    own = rt.saved(structure_set(moved, frame="ct"), tmp_path / "own")
    (case,) = json.loads(cli("compare-dose", files[0], *files, "--sct-rtstruct", own, "--json").out)["cases"]
    assert [row["sct_gy"] - row["ct_gy"] for row in case["structures"]] == pytest.approx([5, 5], abs=0.02)
    rt.saved(structure_set([("x", *moved[0][1:])], frame="ct"), own)
    assert "share no name" in cli("compare-dose", files[0], *files, "--sct-rtstruct", own).err
    assert "manifest alone" in cli("compare-dose", *files).err
    for rows, message in (["a,rd,rd,"], "needs a case name"), (["a,rd,x,rs", "b,rd,y,rs"], "No case could"):
        (tmp_path / "m.csv").write_text("\n".join(["case,ct_dose,sct_dose,rtstruct", *rows]))
        assert message in cli("compare-dose", tmp_path / "m.csv").err


def test_structures_are_matched_one_to_one_whatever_an_import_did_to_their_names(cli, files, tmp_path):
    def saved(name, titles):
        boxes = [[square(z, low, low + 8) for z in (-2, 0, 2)] for low in (-30, -10, 10, 20, 30)]
        drawn = [(title, "ORGAN", box) for title, box in zip(titles, boxes, strict=False)][:: 1 if name == "a" else -1]
        return rt.saved(structure_set(drawn, frame="ct"), tmp_path / name)

    planned = saved("a", ["Node", "Node", "Femoral head, left side", "PTV 60", "Lost"])
    own = saved("b", ["Node", "Node (1)", "Femoral head, le", "ptv_60"])
    result = cli("compare-dose", files[0], files[0], planned, "--sct-rtstruct", own, "--json")
    (case,) = json.loads(result.out)["cases"]
    assert len({row["ct_gy"] for row in case["structures"]}) >= 4 and "Lost" in case["unmatched"]
    assert all(row["sct_gy"] == pytest.approx(row["ct_gy"]) for row in case["structures"])


def test_one_odd_structure_never_stops_the_others(cli, files, tmp_path):
    def bent(mm):
        return [square(z, -10, 10) + np.array([[0, 0, mm * (z == 0)], *[[0, 0, 0]] * 3]) for z in (-4, -2, 0, 2, 4)]

    drawn = [("flat", "", bent(0)), ("bent", "", bent(1)), ("crumpled", "", bent(9)), ("far", "", [square(0, 0, 1e12)])]
    path = rt.saved(structure_set(drawn, frame="ct"), tmp_path / "odd")
    found, said = figures(cli, files[0], path), cli("dvh", files[0], path).err
    assert found.keys() == {"flat", "bent"} and found["bent"] == found["flat"] | {"name": "bent"}
    assert "number 7 is left out" in said and "number 8 is left out" in said


def test_a_tiny_marker_takes_few_samples_with_room_to_move():
    region = contour_region([ellipse(0, 0.5, points=8)], slice_mm=3, coarsest_mm=1, to_move=True)
    assert np.prod((np.array([1, 1, 3]) + 12) / region.GetSpacing()) < 3e6  # Its box, with 6 mm on each side.


def test_structures_of_like_names_are_told_apart_by_their_size():
    small, large = Landmark("PTV", (0, 0, 0), 20), Landmark("PTV", (0.5, 0, 0), 45)
    assert matched([small, large], [large._replace(centre_mm=(0, 0, 0)), small._replace(centre_mm=(0.5, 0, 0))]) == {
        0: 1,
        1: 0,
    }
    assert matched([small], [large._replace(name="PTV_2")]) == {} != matched([small], [small._replace(name="PTV_2")])


def test_a_failed_comparison_keeps_its_folders_out_of_the_report(tmp_path):
    dose, bad = rt.dose(rt.dose_image(lambda *_: 50)), tmp_path / "Doe_Jane" / "rd"
    rt.saved(dose, tmp_path / "rd")
    rt.saved(structure_set([("PTV", "PTV", [ellipse(z, 9) for z in (0, 3)])], frame="ct"), tmp_path / "rs")
    rt.saved(dose, bad).write_bytes(bad.read_bytes()[:900])
    (tmp_path / "m.csv").write_text("case,ct_dose,sct_dose,rtstruct\na,rd,rd,rs\nb,Doe_Jane/rd,rd,rs\n")
    assert list(cbct2ct.compare_dose(tmp_path / "m.csv", out=tmp_path / "out").failed) == ["b"]
    assert not any("Doe" in path.read_text().partition("base64")[0] for path in (tmp_path / "out").iterdir())
    assert "Doe_Jane" not in (tmp_path / "out" / "report.html").read_text()
