"""Commissioning, as its page gives it, for a generated clinic; then each wrong input that it must not pass."""

import json
import re
import shlex
import shutil
import sys
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk

import cbct2ct
import rt_files as rt
from cbct2ct.checks.commissioning import Figure, past_tolerance, verdict_of
from cbct2ct.checks.dose import BEAM_MODEL
from cbct2ct.checks.registration import SIMILARITY, UNCLEAR_LEVEL
from cbct2ct.cli.app import main
from cbct2ct.core.findings import CheckedList
from cbct2ct.dose.inputs import read_dose
from cbct2ct.io.images import Scan, read_image
from cbct2ct.io.manifest import read_manifest
from cbct2ct.io.tolerances import DEFAULTS, read_tolerances
from cbct2ct.metrics.conventions import TissueErrors
from cbct2ct.store.commissioning import CommissioningResult
from cbct2ct.store.results import SEEN_DIGITS
from cbct2ct.workflows import commission as procedure
from cbct2ct.workflows.commission import doses, images
from cbct2ct.workflows.commission.subject import Subject
from cbct2ct.workflows.convert import Conversions
from commissioning_clinic import ClinicPatient
from dicom_files import marker_image
from small_jobs import mirrored

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "commissioning.md").read_text("utf-8")


def run(line):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as out, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", shlex.split(line))
        main()
    return SimpleNamespace(status=stop.value.code or 0, out=out.getvalue())


def contents(folder, pattern):
    return {path: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def follow_the_page(folder):
    patients = ClinicPatient(folder / "p1", 2, scale=0.5), ClinicPatient(folder / "p2", 5, scale=0.44)
    shutil.copy(ROOT / "data_manifests" / "commissioning.csv", folder)
    site = (ROOT / "data_manifests" / "site.yaml").read_text()
    (folder / "site.yaml").write_text(site.replace("commissioning:\n", "commissioning:\n  patients: 2\n"))
    inspect, first, second = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)).splitlines()
    out = folder / "commissioning"

    with chdir(folder):
        listing, result = run(inspect), run(first)
        assert listing.status == 0 and "registration" in listing.out
        assert result.status == 0 and "Commissioning: incomplete" in result.out
        page, record = (out / "commissioning.html").read_text("utf-8"), CommissioningResult.read(out)
        assert "Missing: ct_dose, sct_dose. Import synthetic/p2" in page and ">not tested<" in page
        assert [test for test, verdict in record.verdicts().items() if verdict == "pass"] == ["image", "guards"]
        series = contents(out, "synthetic/*/dicom/*")
        for one in patients:
            one.calculate_all(out / "synthetic" / one.folder.name)
        inputs, result = contents(folder, "p?/**"), run(second)

    record, page = CommissioningResult.read(out), (out / "commissioning.html").read_text("utf-8")
    assert (result.status, record.verdict) == (0, "pass"), record.reasons
    assert json.loads(result.out) == json.loads((out / record.FILE).read_text()) == record.content()
    assert len(series) > 40 and series == contents(out, "synthetic/*/dicom/*") and inputs == contents(folder, "p?/**")
    for test, name, low, high in [
        ("ct_numbers", "cbct_mae_hu", 50, 150),
        ("ct_numbers", "mae_hu", 8, 20),  # The reference's own noise gives 8.
        ("ct_numbers", "soft_tissue_bias_hu", -4, 4),
        ("dose", "target_percent", -1, 1),
        ("estimate", "gamma_pass_percent", 98, 100),
        ("estimate", "beam_model_percent", 0.1, 4),
    ]:
        assert [low <= figure(one, name) <= high for one in record.of_test(test)] == [True, True], (test, name)
    assert ["mirrored" in one.message for one in record.of_test("guards")[0].checks] == [True, False]
    assert (record.tolerances["patients"].set_by, record.tolerances["bone_hu"].set_by) == ("site file", "default")
    for shown in (record.weights_sha256, "Brilliance Big Bore", "at least 95 %", "Signature", "&lt;i&gt;Organ of ***"):
        assert shown in page
    assert record.notes[0] in page and "looser than the defaults: patients (2 patients)." in record.notes[0]
    assert page.count("data:image/png") == 24 and "<i>" not in page
    assert not re.search("ID-471|Doe[,^]", page + result.out)
    return patients


def figure(trial, name):
    return next(one.value for one in trial.figures if one.name == name)


class Clinic:
    """The first patient of a finished commissioning, whose tests can be repeated with other cells in the row."""

    def __init__(self, folder):
        self.folder, self.out, manifest = folder, folder / "commissioning", folder / "commissioning.csv"
        self.patient = follow_the_page(folder)[0]
        (case, _), (outcome, _) = self.converted("synthetic")
        self.subject = Subject(read_manifest(manifest)[0], case, outcome, self.out, read_tolerances(None))
        self.subject.reference = images.reference_pair(case, folder / "p1" / "new_ct")
        (self.treated, _), (self.estimate, _) = self.converted("estimates", dose=True)

    def converted(self, place, **more):
        settings = {"series": (), "site": self.folder / "site.yaml", "overwrite": False} | more
        conversions = Conversions(self.out / place, "ct_guided", None, None, {"find_ct": True}, **settings)
        return conversions.run(self.folder / "commissioning.csv")

    def tried(self, test, subject=None, **cells):
        row = replace(self.subject.row, cells=self.subject.row.cells | {key: str(one) for key, one in cells.items()})
        runs = {"ct_numbers": images.ct_numbers_trial, "dose": doses.dose_trial}
        runs["estimate"] = lambda subject: doses.estimate_trial(subject, self.treated, self.estimate)
        return replace(subject or self.subject, row=row).tried(test, runs[test])

    def on_sct(self, place, **options):
        return self.patient.calculate_on_synthetic(place, self.subject.outcome.folder, **options)

    def expect(self, verdict, words, test, **cells):
        trial = self.tried(test, **cells)
        assert trial.verdict == verdict and words in " ".join(trial.reasons), (cells, trial.reasons)
        return trial


def wrong_references(clinic):
    patient, turn = clinic.patient, sitk.Euler3DTransform((0, 0, 0), 0.02, 0, 0.05, (3.3, -2.5, 1.2))
    sitk.WriteImage(sitk.Resample(patient.old, turn, sitk.sitkLinear, -1000), clinic.folder / "copy.nii")
    for words, reference in {
        "guided the conversion": "p1/export",
        "matches that of the planning CT": "copy.nii",
        "is a synthetic CT": clinic.subject.outcome.folder / "dicom",
        "a CBCT, by its header": patient.series("another cbct", patient.cbct, name="another"),
        "different patient IDs": "p2/new_ct",
        "mirrored": patient.series("mirrored", mirrored(patient.new), kind="ct", name="mirrored"),
        "reference_ct_series": "p1",
    }.items():
        assert clinic.expect("fail", words, "ct_numbers", reference_ct=reference).figures == []
    later = patient.series("later", patient.new, kind="ct", name="later", date="20240320")
    later = images.reference_pair(clinic.subject.case, later)
    assert "is 9.0 d," in past_tolerance(images._days_apart(later, 1))[0].message
    fresh = replace(clinic.subject.case, ct=later.ct)
    assert [one.verdict for one in images._date_checks(fresh, later)] == ["warn"]
    clinic.expect("incomplete", "Missing: reference_ct", "ct_numbers", reference_ct="")

    result, folder = clinic.subject.outcome.record, clinic.subject.outcome.folder
    replace(result, weights_saw=[result.sha256["ct"][:SEEN_DIGITS]]).write(folder)
    sitk.WriteImage(patient.new, clinic.folder / "new.nii")
    assert (
        "CBCT's day" in clinic.expect("warn", "trained or validated", "ct_numbers", reference_ct="new.nii").reasons[1]
    )
    result.write(folder)

    not_dicom = replace(clinic.subject.outcome, folder=clinic.folder / "no series")
    for test in ("dose", "estimate"):
        clinic.expect("incomplete", "CBCT is not DICOM", test, subject=replace(clinic.subject, outcome=not_dicom))


def wrong_cohorts(clinic):
    copy = Scan(Path("anonymised"), image=read_image(clinic.subject.case.ct))
    cases = [clinic.subject.case, replace(clinic.subject.case, ct=copy, patient="another")]
    subjects = [replace(clinic.subject, case=case) for case in cases]
    assert not list(procedure._too_few(subjects, 2))
    procedure._join_copies(subjects)
    assert [one.verdict for one in procedure._too_few(subjects, 2)] == ["incomplete"] * 3

    installed = CommissioningResult.read(clinic.out)
    last = replace(installed, libraries=installed.libraries | {"torch": "1.0"})
    record = procedure._record([clinic.subject], [], {}, installed.tolerances, last)
    assert (record.verdict, record.libraries["torch"]) == ("warn", "1.0") and "change of torch." in record.reasons[0]


def wrong_doses(clinic):
    patient, on_sct = clinic.patient, clinic.on_sct
    for words, dose in {
        "different patient IDs": "p2/on_sct",
        "is the ct_dose again": "p1/on_ct/rd",
        "not in the frame of reference of the synthetic CT": "p1/export",
        "on another series than this synthetic CT": on_sct("on cbct", scan="cbct", series_uid=None),
        "monitor units differ": on_sct("more units", units=2020),
        "beams differ": on_sct("wider", x=(-31, 30)),
        "an estimate by cbct2ct": clinic.estimate.folder / "rtdose.dcm",
        "must be an RTDOSE": clinic.estimate.folder / "dose_estimate.nii.gz",
        "site.yaml is": "site.yaml",
    }.items():
        assert clinic.expect("fail", words, "dose", sct_dose=dose).figures == []
    clinic.expect("fail", "frame of reference of the reference CT", "dose", ct_dose="p1/export")
    clinic.expect("incomplete", "Missing: reference_reg", "dose", reference_reg="")
    clinic.expect("fail", "is the planned dose", "estimate", recalculated_dose="p1/export")
    clinic.expect("fail", "not the treated one", "estimate", recalculated_dose="p1/wider")

    hot = clinic.expect("fail", "Gamma pass rate at 2%/2 mm", "dose", sct_dose=on_sct("hot", factor=1.05))
    assert figure(hot, "target_percent") == pytest.approx(5, abs=0.7)
    clinic.expect("fail", "Largest target difference is -", "estimate", recalculated_dose="p1/hot")
    for name in ("rp", "rs"):
        (on_sct(f"no {name}") / name).unlink()
        clinic.expect("incomplete", "The files do not show", "dose", sct_dose=f"p1/no {name}")
    clinic.expect(
        "incomplete", "has no structures", "dose", ct_dose=shutil.copy(patient.folder / "on_ct/rd", clinic.folder)
    )
    clinic.expect("incomplete", "No target", "dose", ct_dose=patient.calculate_on_new("no target", target="ORGAN"))
    cut = clinic.expect("incomplete", "No organ", "dose", ct_dose=patient.calculate_on_new("cut", columns=np.s_[:25]))
    assert "1 organ(s) are left out" in cut.notes[0] and figure(cut, "gamma_pass_percent") > 95
    clinic.expect("warn", "different patient names", "dose", sct_dose=on_sct("renamed", PatientName="Roe^Ann"))
    refused = replace(clinic.estimate, record=replace(clinic.estimate.record, checks=[BEAM_MODEL(20)]))
    assert doses.estimate_trial(clinic.subject, clinic.treated, refused).verdict == "fail"
    one_plan = shutil.copytree(patient.folder / "on_ct", patient.folder / "one plan")
    image = read_dose(patient.folder / "on_sct").image
    rt.saved(rt.dose(image, name="other scan", plan="on_ct rp", frame="cbct", patient=patient.id), one_plan / "rd")
    clinic.expect("warn", "cannot show which series", "dose", sct_dose=one_plan)


def after_an_upgrade(clinic, monkeypatch):
    """With a new goal, a guard that is broken, another patient's CT, and an earlier image that was 8 HU higher."""
    earlier, folder = shutil.copytree(clinic.out, clinic.folder / "earlier"), clinic.folder
    sitk.WriteImage(sitk.ReadImage(path := earlier / "synthetic/p1/sct.nii.gz") + 8, path)
    (folder / "new.yaml").write_text((folder / "site.yaml").read_text().replace("D95 > 95%", "D95 > 90%"))
    rows = ["Patients", "Case;CBCT;CT;Same-day CT;Simulated;RTPLAN", "p1;p1/export;p1/export;;yes;p1/reg.dcm"]
    (folder / "new.csv").write_text("\n".join([*rows, "mixed;p1/export;p2/new_ct;p1/new_ct;;"]))
    monkeypatch.setattr(images, "convert_image", lambda *_, **__: SimpleNamespace(verdict="warn", checks=[]))

    with chdir(folder):
        result = run("cbct2ct commission new.csv --out commissioning --site new.yaml --earlier earlier")
    record = CommissioningResult.read(clinic.out)
    trials = {(one.test, one.case): one for one in record.trials}
    assert result.status == 1 and "(simulated data)" in (clinic.out / "commissioning.html").read_text("utf-8")
    assert "made anew" in trials["image", "p1"].notes[-1] and trials["image", "mixed"].verdict == "fail"
    assert "The synthetic CT failed" in trials["ct_numbers", "mixed"].reasons[0]
    assert "There is no estimate" in trials["estimate", "p1"].reasons[0]
    assert [one.name for one in trials["guards", "p1"].checks if one.verdict != "pass"] == ["guard", "not_tested"]
    assert figure(trials["constancy", "p1"], "mean_change_hu") == pytest.approx(-8, abs=0.5)
    assert trials["constancy", "p1"].verdict == "fail" and clinic.tried("dose").verdict == "pass"
    assert (
        clinic.subject.tried("constancy", lambda one: images.constancy_trial(one, folder / "gone")).verdict
        == "incomplete"
    )


def once_for_each_pair(work):
    known = {}

    def once(first, second, **chosen):
        if (key := (sitk.Hash(first), sitk.Hash(second))) not in known:
            known[key] = work(first, second, **chosen)
        return known[key]

    return once


def test_the_procedure_passes_a_sound_clinic_and_no_wrong_input(tmp_path, monkeypatch):
    """One test, since each worker that got a part of it would have to commission the clinic again."""
    for name in ("convert_image", "align"):  # Both runs try the same guards, and one reference is tried twice.
        monkeypatch.setattr(images, name, once_for_each_pair(getattr(images, name)))
    clinic = Clinic(tmp_path)
    wrong_references(clinic)
    wrong_doses(clinic)
    wrong_cohorts(clinic)
    after_an_upgrade(clinic, monkeypatch)


def test_with_no_sound_case_nothing_is_tested(cli, tmp_path):
    (tmp_path / "m.csv").write_text("case,cbct,ct,reference_ct\na,absent,absent,absent")
    result = cli("commission", tmp_path / "m.csv", "--out", tmp_path / "out", "--tolerance", "Gamma=3/2", "--json")
    found = json.loads(result.out)
    assert (result.status, found["verdict"], found["tolerances"]["gamma"]["value"]) == (1, "fail", "3%/2 mm")
    assert set(found["tests"].values()) == {"fail", "incomplete"} and "1 patient(s), and 5 are needed" in result.err
    again = cbct2ct.commission(tmp_path / "m.csv", out=tmp_path / "again", earlier=tmp_path / "out")
    assert "had none of these scans" in again.record.of_test("constancy")[0].reasons[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("m.csv --tolerance bone=3", "is not a tolerance"),
        ("m.csv --tolerance bone_hu", "name and value"),
        ("m.csv --tolerance bone_hu=1 --tolerance bone_hu=2", "once"),
        ("m.csv --tolerance bone_hu=nan", "a number (HU)"),
        ("m.csv --tolerance gamma_pass_percent=0", "more than 0"),
        ("m.csv --tolerance gamma=2/2,3/3", "one criterion"),
        ("m.csv --site flat.yaml", "under commissioning"),
        ("m.csv --site misspelt.yaml", "is not a setting"),
        ("m.csv --earlier .", "no earlier commissioning"),
        ("m.csv --out m.csv", "no commissioning wrote"),
        ("pairs.csv", "no reference_ct column"),
        (".", "is no manifest"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    files = {"m.csv": "cbct,ct,reference_ct\na,b,c", "pairs.csv": "cbct,ct,reference\na,b,c"}
    for name, text in (files | {"flat.yaml": "commissioning: 3", "misspelt.yaml": "commissioning: {bone: 3}"}).items():
        Path(name).write_text(text)
    result = cli("commission", "--out", "out", *arguments.split())
    assert result.status == 2 and words in result.err and not Path("out").exists()


@pytest.mark.parametrize(("similarity", "verdict"), [(0.8, "incomplete"), (0.4, "pass")])
def test_a_failure_that_a_reg_would_lift_proves_no_guard(monkeypatch, similarity, verdict):
    result = CheckedList([], [SIMILARITY(similarity), UNCLEAR_LEVEL()])
    monkeypatch.setattr(images, "convert_image", lambda *_: result)
    assert verdict_of([images._guard("It", None, Scan(Path("ct"), image=marker_image()), {})]) == verdict


def test_a_tolerance_is_looser_if_more_would_pass():
    looser = {"patients": 4, "gamma_pass_percent": 90, "bone_hu": 101, "gamma": "1%/3 mm"}
    stricter = {"patients": 6, "gamma_pass_percent": 96, "bone_hu": 100, "gamma": "1%/2 mm"}
    assert [procedure._is_looser(*one) for one in (*looser.items(), *stricter.items())] == [True] * 4 + [False] * 4


def test_gas_is_judged_only_as_lung_and_a_bias_either_way():
    subject = SimpleNamespace(tolerance=lambda name: DEFAULTS[name].value)

    def missed(gas_voxels):
        tissues = {"soft_tissue": TissueErrors(30, 30, -21, 900), "gas_and_lung": TissueErrors(90, 90, 51, gas_voxels)}
        return [one.value for one in past_tolerance(list(images._tissue_figures(tissues, subject)))]

    assert (missed(99), missed(100)) == ([-21], [-21, 51])
    assert not any(Figure("a", "A", np.nan, "%", 1, at_least).is_within for at_least in (False, True))


def test_the_page_gives_every_tolerance_with_its_default():
    listed = {}
    for names, values in re.findall(r"^\| (`.*`) \| (\d.*?) \|", PAGE.partition("## Tolerances")[2], re.MULTILINE):
        listed |= dict(zip(names.replace("`", "").split(", "), values.split(", "), strict=True))
    assert listed == {name: str(one.value) for name, one in DEFAULTS.items()}
