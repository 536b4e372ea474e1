"""From a clinic's export to carried contours and the day's dose."""

import json
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from matplotlib.path import Path as Polygon

import dicom_files
import rt_files as rt
from cbct2ct.cases.find import conversion_cases
from cbct2ct.cases.treatment import read_planning_structures, read_treatment
from cbct2ct.core.memory import PlanMemory
from cbct2ct.errors import InputError
from cbct2ct.simulation.pairs import simulate_pair
from clinic_export import UNITS, Export
from small_jobs import ball
from structure_files import ellipse, structure_set

pytestmark = pytest.mark.usefixtures("shared_steps")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return Export(tmp_path_factory.mktemp("export"))


@pytest.fixture
def copy(export, tmp_path):
    return shutil.copytree(export.folder, tmp_path / "in")


def only_case(out):
    (record,) = out.glob("*/result.json")
    return record.parent, json.loads(record.read_text())


def masks_by_matplotlib(path, grid):
    dataset, masks = pydicom.dcmread(path), {}
    places = np.argwhere(np.ones(grid.GetSize()[1::-1]))[:, ::-1] * grid.GetSpacing()[:2] + grid.GetOrigin()[:2]
    for roi, drawing in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        mask = masks[roi.ROIName] = np.zeros(grid.GetSize()[::-1], bool)
        for contour in drawing.ContourSequence:
            points = np.reshape(contour.ContourData, (-1, 3))
            z = grid.TransformPhysicalPointToIndex(points[0].tolist())[2]
            mask[z] ^= Polygon(points[:, :2]).contains_points(places).reshape(mask[z].shape)
    return masks


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


@pytest.mark.parametrize("frame", ["cbct", "ct"])
def test_contours_are_carried_into_a_valid_structure_set(cli, dicom_errors, export, tmp_path, frame):
    assert cli("convert", export.folder, "--out", tmp_path, "--frame", frame).status == 0
    folder, record = only_case(tmp_path)
    written, sct = pydicom.dcmread(folder / "rtstruct.dcm"), sitk.ReadImage(folder / "sct.nii.gz")
    slices = {one.SOPInstanceUID: one for one in map(pydicom.dcmread, folder.glob("dicom/*"))}
    first, (in_frame,) = next(iter(slices.values())), written.ReferencedFrameOfReferenceSequence
    assert (
        in_frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence[0].SeriesInstanceUID == first.SeriesInstanceUID
    )
    assert (written.ApprovalStatus, written.PatientID) == ("UNAPPROVED", "ID-4711")
    assert in_frame.FrameOfReferenceUID == first.FrameOfReferenceUID == dicom_files.uid_of("ID-4711", frame, "frame")
    for contour in (one for drawing in written.ROIContourSequence for one in drawing.ContourSequence):
        assert (
            contour.ContourData[2]
            == slices[contour.ContourImageSequence[0].ReferencedSOPInstanceUID].ImagePositionPatient[2]
        )
    masks, back = masks_by_matplotlib(folder / "rtstruct.dcm", sct), export.day.cbct_to_ct.GetInverse()

    def expected(offset_mm, radius_mm):
        centre_mm = np.add(export.isocentre, offset_mm).tolist()
        return ball(sct, back.TransformPoint(centre_mm) if frame == "cbct" else centre_mm, radius_mm)

    assert all(dice(masks[name], expected(*one)) > 0.92 for name, one in export.balls.items())
    assert dice(masks["<b>ring"], expected((-60, 0, 0), 20) & ~expected((-60, 0, 0), 12)) > 0.88
    assert dice(masks["Body"], sitk.GetArrayFromImage(sct) > -400) > 0.98
    moved = {one["name"]: one["moved"] for one in record["contours"]["carried"]}
    assert (moved["PTV"], moved["<b>ring"], record["contours"]["left_out"]) == ("rigidly", "deformed", ["Couch"])
    assert "<b>ring" not in (folder / "report.html").read_text()
    assert dicom_errors(folder / "rtstruct.dcm", "RTStructureSet") == []


def test_the_treatments_registration_shows_the_set_up_error_that_our_fit_hides(cli, export, copy, tmp_path):
    result = cli("dose", copy, "--out", tmp_path / "out", "--deform-targets")
    folder, record = only_case(tmp_path / "out")
    assert result.status == 0 and "no reason to replan" in result.out and "hides the day's set-up error" in result.err
    assert record["dose"]["placed_by"] == "fit" and record["contours"]["carried"][0]["moved"] == "deformed"
    assert max(abs(one) for one in record["dose"]["structures"][0]["change_percent"].values()) < 1
    estimate = sitk.ReadImage(folder / "dose_estimate.nii.gz")
    assert estimate.EvaluateAtPhysicalPoint((0, 0, 0)) == pytest.approx(
        export.dose.EvaluateAtPhysicalPoint(export.isocentre), rel=0.02
    )
    assert "skipped" in cli("dose", copy, "--out", tmp_path / "out", "--deform-targets").out

    rt.saved(export.registration(error_mm=18), copy / "reg")
    (tmp_path / "site.yaml").write_text("Target limit percent: 2,5 %\norgan_limit_percent: 1")
    (row,) = json.loads(cli("dose", copy, "--out", tmp_path / "out", "--site", tmp_path / "site.yaml", "--json").out)
    (target, *organs), page = row["dose"]["structures"], (folder / "report.html").read_text()
    checks = {check["name"]: check for check in only_case(tmp_path / "out")[1]["checks"]}
    assert checks["isocentre"]["value"] == pytest.approx(18, abs=1) and checks["isocentre"]["verdict"] == "warn"
    assert row["dose"]["target_limit_percent"] == 2.5
    assert target["over_limit"] == ["d95_gy"] and [bool(one["over_limit"]) for one in organs] == [False, True]
    assert "Replanning deserves a look" in page and "an estimate" in page and "Blase" not in row["message"]


def chosen(source, **options):
    (case,) = conversion_cases(source=source, ct=None, find_ct=True, mask_method="threshold", **options)
    return case


def test_a_plans_files_are_read_once_until_one_is_written_again(copy):
    memory, case = PlanMemory(), chosen(copy, dose=True)
    first, drawn = read_treatment(case, memory), read_planning_structures(case, memory).structures
    assert read_treatment(case, memory).beams is first.beams
    assert read_planning_structures(case, memory).structures[0] is drawn[0]
    plan, dose, structures = (pydicom.dcmread(one.path) for one in (case.plan, *case.doses, case.structure_set))
    dose.DoseGridScaling = f"{2 * dose.DoseGridScaling:.6e}"
    dose.save_as(dose.filename)
    assert np.max(read_treatment(case, memory).planned_gy) == pytest.approx(2 * np.max(first.planned_gy), rel=1e-4)
    plan.FractionGroupSequence[0].NumberOfFractionsPlanned = first.fractions + 1
    plan.save_as(plan.filename)
    assert read_treatment(case, memory).fractions == first.fractions + 1
    structures.StructureSetROISequence[0].ROIName = "CTV"
    structures.save_as(structures.filename)
    assert read_planning_structures(case, memory).structures[0].name == "CTV" != drawn[0].name


def test_the_isocentre_comes_from_the_best_source(export, copy):
    points = []
    for x, kind in enumerate(["ACQ_ISOCENTER", "INITLASERISO", "INITMATCHISO"]):
        points.append((f"Point {x}", kind, [np.array([[30.0 * x, 4, 5]])]))
        rt.saved(structure_set(points, name="own"), copy / "own")
        treatment = read_treatment(case := chosen(copy, dose=True))
        assert treatment.placed_by == "cbct_isocentre" and treatment.place.tolist() == [30 * x, 4, 5]
        assert [one.value for one in case.checks if one.name == "isocentre"] == [30 * x][: bool(x)]
    assert chosen(copy).structure_set.path.endswith("rs")
    rt.saved(export.registration(), copy / "reg")
    assert read_treatment(chosen(copy, dose=True)).placed_by == "registration"


def test_a_given_isocentre_and_a_short_cbct(cli, export, copy, tmp_path):
    sitk.WriteImage(export.day.cbct[:, :, export.day.cbct.GetDepth() // 2 - 3 :], tmp_path / "cbct.nii")
    named = [word for kind in ("plan", "dose", "struct") for word in (f"--rt{kind}", copy / "rt")]
    result = cli(
        "dose", tmp_path / "cbct.nii", "--ct", copy / "ct", *named, "--isocentre", "0,-4,0", "--out", tmp_path / "out"
    )
    assert result.status == 0, result.err
    checks = {check["name"]: check for check in only_case(tmp_path / "out")[1]["checks"]}
    assert checks["isocentre"]["value"] == pytest.approx(4, abs=1) and checks["targets_seen"]["verdict"] == "warn"


def test_two_structure_sets_need_a_plan_or_a_choice(cli, export, copy, tmp_path):
    second = export.save_structures("second", copy)
    assert chosen(copy).structure_set.path.endswith("rs")
    (copy / "rt" / "rp").unlink()
    result = cli("convert", copy, "--out", tmp_path / "out")
    assert (
        result.status == 0
        and "Choose with --rtstruct" in result.err
        and "contours" not in only_case(tmp_path / "out")[1]
    )
    warped = [("warped", "ORGAN", [ellipse(0, 20) + np.linspace(0, 1, 90)[:, None] ** 4 * (0, 0, 9)])]
    rt.saved(structure_set(warped, frame="ct"), second)
    result = cli("convert", copy, "--out", tmp_path / "out", "--rtstruct", second)
    assert result.status == 0 and "number 5 is left out" in result.err
    assert list(tmp_path.glob("out/*/rtstruct.dcm"))


def test_what_cannot_be_estimated_is_refused_by_name(cli, export, copy, tmp_path):
    def refused(message, *options, **files):
        paths = [rt.saved(dataset, tmp_path / name) for name, dataset in files.items()]
        named = [word for path in paths for word in (f"--{path.name}", path)]
        result = cli("dose", copy, "--out", tmp_path / "out", *options, *named)
        assert result.status == 2 and message in result.err and not list(tmp_path.glob("out/*/result.json")), result.err

    refused("beam 1 has a block", rtplan=rt.plan([rt.beam(BlockSequence=[dicom_files.item(BlockNumber=1)])]))
    refused("different patient IDs", rtplan=rt.plan([rt.beam()], patient="B"))
    refused("not in the planning CT's frame", rtdose=rt.dose(export.dose, frame="other"))
    refused("No dose belongs", rtdose=rt.dose(export.dose, plan="other"))
    refused("lacks some beams", rtdose=rt.dose(export.dose, beam=1))
    refused("structure set of the plan", rtplan=rt.plan([rt.beam()], structures="other"))
    refused("holds no contours", rtstruct=structure_set([("iso", "ISOCENTER", [np.zeros((1, 3))])]))
    refused("X,Y,Z", "--isocentre", "1,2")
    refused("X,Y,Z", "--isocentre", "middle")
    for number in (1, 2):
        rt.saved(export.registration(number, name=number), copy / f"reg{number}")
    refused("2 different registrations")
    rt.saved(rt.plan([rt.beam()], name="boost"), copy / "rt" / "boost")
    rt.saved(rt.dose(export.dose, name="boost dose", plan="boost"), copy / "rt" / "boost dose")
    refused("2 plans")
    shutil.rmtree(copy / "rt")
    refused("has no plan")
    with pytest.raises(InputError, match="has a planning CT"):
        conversion_cases(source=copy / "cbct", ct=None, find_ct=False, mask_method="threshold", dose=True)
    dicom_files.write_series(copy / "b" / "cbct", export.day.cbct, patient="B")
    dicom_files.write_series(copy / "b" / "ct", export.ct, kind="ct", patient="B")
    refused("several planning CTs", rtplan=rt.plan([rt.beam()]))


def test_the_estimate_is_never_compared_across_frames_unasked(cli, export, copy, tmp_path):
    reg, planned = rt.saved(export.registration(), copy / "reg"), copy / "rt" / "rd"
    assert "report.html" in cli("dose", copy, "--out", tmp_path / "out").err
    estimate = only_case(tmp_path / "out")[0] / "dose_estimate.nii.gz"
    assert "different frames" in cli("gamma", planned, estimate).err
    bare = shutil.copy(estimate, tmp_path / "dose.nii.gz")
    assert "Check that they are in one frame" in cli("gamma", planned, bare).err
    for pair in ((planned, estimate), (planned, bare), (bare, planned)):
        assert (
            json.loads(cli("gamma", *pair, "--transform", reg, "--criteria", "3/3", "--json").out)["pass_percent"] > 95
        )


def test_a_manifest_from_inspect_keeps_the_rt_files_that_lie_apart(cli, copy, tmp_path):
    assert cli("inspect", copy, "--manifest", tmp_path / "cases.csv").status == 0
    case = chosen(tmp_path / "cases.csv", dose=True)
    assert len(read_treatment(case).beams) == 4 and read_planning_structures(case).structures[0].name == "PTV"


def test_inspect_gives_the_inputs_that_the_job_uses_and_only_those_count_for_a_rerun(cli, export, copy, tmp_path):
    rt.saved(export.registration(), copy / "rt" / "reg")
    export.save_structures("draft", copy)
    (listed,) = json.loads(cli("inspect", copy, "--json").out)["cases"]
    chosen = {one["role"]: one for one in listed["inputs"]}
    assert chosen["structure_set"]["files"] == [str(copy / "rt" / "rs")]
    assert (
        chosen["structure_set"]["why"] == "The plan refers to it"
        and "The plan refers to it" in cli("inspect", copy).out
    )

    def status():
        return json.loads(cli("dose", copy, "--out", tmp_path / "out", "--json").out)[0]["status"]

    assert status() == "done"
    folder, record = only_case(tmp_path / "out")
    assert record["inputs"] == {role: one["why"] for role, one in chosen.items()} and len(chosen) == 6
    assert record["sha256"].keys() == chosen.keys() and "The plan refers to it" in (folder / "report.html").read_text()
    (copy / "rt" / "draft").unlink()
    assert status() == "skipped"
    rt.saved(rt.dose(export.dose * 1.01), copy / "rt" / "rd")
    assert status() == "done"


def estimated(source, out, *, status, cli, options=()):
    result = cli("dose", source, "--out", out, *options)
    folder, record = only_case(out)
    assert result.status == status, result.err
    assert ("dose" in record) == (folder / "dose_estimate.nii.gz").exists() == (status == 0)
    assert status == 0 or "no reason to replan" not in result.out + (folder / "report.html").read_text()
    return {check["name"]: check["verdict"] for check in reversed(record["checks"]) if check["verdict"] != "pass"}


@pytest.mark.parametrize(("place_mm", "names"), [((0, 0, 0), ["target", "beams"]), ((75, 0, 0), ["beams"])])
def test_doubt_in_a_target_or_a_beam_is_a_finding(cli, export, copy, tmp_path, monkeypatch, place_mm, names):
    unsure = np.uint8(ball(export.day.cbct, place_mm, 17))
    monkeypatch.setattr("cbct2ct.transforms.restore.doubt_map", lambda *_, **__: unsure)
    found = estimated(copy, tmp_path / "out", status=0, cli=cli, options=["--frame", "ct"])
    assert {name: found[name] for name in found if "doubt" in name} == {f"doubt_in_{name}": "warn" for name in names}
    doubt, sct = (sitk.ReadImage(only_case(tmp_path / "out")[0] / f"{name}.nii.gz") for name in ("doubt", "sct"))
    assert doubt.IsSameImageGeometryAs(sct) and doubt[doubt.TransformPhysicalPointToIndex(export.isocentre)] == (
        "target" in names
    )


def test_beams_that_are_turned_wrongly_are_refused(cli, export, copy, tmp_path):
    beams = [rt.beam(angle, isocentre=export.isocentre, x=(-30, 30), y=(-30, 30)) for angle in (45, 135, 225, 315)]
    rt.saved(rt.plan(beams, units=UNITS), copy / "rt" / "rp")
    result = cli("dose", copy, "--out", tmp_path / "out")
    assert result.status == 2 and "our dose differs from the plan's" in result.err


def test_a_dose_of_the_wrong_scale_is_refused_unless_the_site_calibrates_so(cli, export, copy, tmp_path):
    rt.saved(rt.dose(export.dose * 1.4), copy / "rt" / "rd")
    result = cli("dose", copy, "--out", tmp_path / "out")
    assert result.status == 2 and "times what the plan's monitor units give" in result.err
    (tmp_path / "site.yaml").write_text("cgy_per_mu: 1.4")
    assert "dose_scale" not in estimated(
        copy, tmp_path / "out", status=0, cli=cli, options=["--site", tmp_path / "site.yaml"]
    )


def test_a_target_that_the_dose_grid_cuts_is_a_finding(cli, export, copy, tmp_path):
    rt.saved(rt.dose(export.dose[:, :, :15]), copy / "rt" / "rd")
    assert estimated(copy, tmp_path / "out", status=0, cli=cli)["targets_in_grid"] == "warn"


def test_a_plan_with_a_bolus_that_the_cbct_lacks_shows_the_change(cli, export, copy, tmp_path):
    x = export.isocentre[0]
    column = sitk.GetArrayFromImage(export.ct)[:, :, export.ct.TransformPhysicalPointToIndex(export.isocentre)[0]]
    skin_mm = export.ct.GetOrigin()[1] + 2.5 * (column[len(column) // 2] > -500).argmax()
    planes = [contour[0, 2] for contour in export.ball((0, 0, 0), 30)]
    dataset = structure_set(
        [*export.structures, ("Bolus", "BOLUS", [ellipse(at, 45, 9, centre=(x, skin_mm - 11)) for at in planes])],
        frame="ct",
        drawn_on="ct",
    )
    dataset.SpecificCharacterSet = "ISO_IR 192"
    rt.saved(dataset, copy / "rt" / "rs")
    plan = pydicom.dcmread(copy / "rt" / "rp")
    plan.BeamSequence[0].ReferencedBolusSequence = [dicom_files.item(ReferencedROINumber=10)]
    rt.saved(plan, copy / "rt" / "rp")
    assert estimated(copy, tmp_path / "out", status=0, cli=cli)["overrides"] == "warn"
    # Without 16 mm of bolus, one beam of four gives 7% more.
    assert 1 < only_case(tmp_path / "out")[1]["dose"]["structures"][0]["change_percent"]["d95_gy"] < 3.5


def test_a_beam_through_a_part_without_data_fails(cli, export, copy, tmp_path):
    narrow = simulate_pair(export.ct, 12, pixel_mm=2.5, length_mm=80, severity=0.4, field_radius_mm=120)
    for name in ("cbct", "ct"):
        shutil.rmtree(copy / name)
    dicom_files.write_series(copy / "cbct", narrow.cbct)
    end = export.ct.TransformPhysicalPointToIndex(export.isocentre)[2] + 6
    dicom_files.write_series(copy / "ct", export.ct[:, :, :end], kind="ct")
    rt.saved(export.registration(), copy / "reg")
    assert estimated(copy, tmp_path / "out", status=1, cli=cli)["dose_in_no_data"] == "fail"
