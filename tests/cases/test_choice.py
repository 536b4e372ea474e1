"""One rule chooses the inputs: an option, then references, then frames and dates, and a folder's name last."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import cbct2ct
import rt_files as rt
from cbct2ct.cases.find import find_cases
from cbct2ct.cases.layout import patient_key
from cbct2ct.cases.treatment import read_treatment
from cbct2ct.core.radiotherapy import Person, without_identities
from cbct2ct.errors import InputError
from course_export import DOSE, LATIN_1, Course, images, shift
from dicom_files import marker_image, uid_of

FOLDERS = [
    "cbct",
    "ct",
    "CT",
    "ct_replan",
    "ct_old",
    "planning",
    "pCT",
    "CBCT 2",
    "day 1/cbct",
    "day 1/ct",
    LATIN_1,
    ".",
]


def add_planning(course, ct, month, rng):
    """A CT with what was planned on it, and spare plans. Gives the inputs that a CBCT of its month must get."""
    place = rng.choice(FOLDERS)
    course.scan(ct, f"2024{month:02d}01", kind="ct", place=place)
    rs, rp, approved = f"{ct} rs", f"{ct} rp", rng.choice([f"2024{month:02d}05", None])
    course.structures(rs, ct, place=rng.choice([place, "rt"]))
    course.plan(rp, rs, ct, approved=approved, place=rng.choice(FOLDERS))
    parts = {
        "PLAN": {"whole": {}},
        "FRACTION": {"group": {"DoseSummationType": "FRACTION"}},
        "FRACTION_SESSION": {"session": {"DoseSummationType": "FRACTION_SESSION", "share": 0.2}},
        "BEAM": {f"beam {n}": {"beam": n, "share": 0.5} for n in (1, 2)},
        "BEAM_SESSION": {f"once {n}": {"beam": n, "share": 0.1, "DoseSummationType": "BEAM_SESSION"} for n in (1, 2)},
    }
    exported = sorted(rng.sample(list(parts), rng.randint(1, 3)), key=list(parts).index)
    for name, options in (pair for kind in exported for pair in parts[kind].items()):
        course.dose(f"{ct} {name}", rp, ct, place=rng.choice(FOLDERS), **options)
    course.dose(f"{ct} dvh", rp, ct, Rows=None)
    spares = [{"ApprovalStatus": "REJECTED"}, {"PlanIntent": "VERIFICATION"}, {"ApprovalStatus": "UNAPPROVED"}]
    chosen = rng.sample(spares, rng.randint(0, 2))
    for number, spare in enumerate(chosen):
        course.structures(f"{ct} draft {number}", ct)
        course.plan(f"{ct} spare {number}", rng.choice([rs, f"{ct} draft {number}"]), ct, **spare)
        if rng.random() < 0.7:
            course.dose(f"{ct} spare dose {number}", f"{ct} spare {number}", ct, share=3)
    doses = " + ".join(f"{ct} {name}" for name in parts[exported[0]])
    return {"ct": ct, "structure_set": rs, "plan": rp, "doses": doses}, bool(approved) or spares[2] not in chosen


def add_course(course, rng):
    """Gives each CBCT's right inputs and shift, and whether the files prove them."""
    rounds = [add_planning(course, f"ct{month}", month, rng) for month in range(1, rng.randint(1, 3) + 1)]
    truths, one_frame = {}, rng.choice([None, "linac"])
    for day in range(10, 10 + rng.randint(1, 4)):
        month = rng.randint(1, len(rounds))
        (right, plan_is_clear), cbct = rounds[month - 1], f"cbct{day}"
        date, names_plan, regs = f"2024{month:02d}{day}", rng.random() < 0.3, rng.choice([0, 1, 1, 1, 2])
        course.scan(cbct, date, place=rng.choice(FOLDERS), frame=one_frame, plan=right["plan"] if names_plan else None)
        for number in range(regs):
            options = {"frame": one_frame, "by_images": bool(one_frame) or rng.random() < 0.5, "ContentDate": date}
            course.reg(f"{cbct} reg{number}", cbct, right["ct"], day + number, place=rng.choice(FOLDERS), **options)
        if rng.random() < 0.5:
            course.structures(f"{cbct} rs", cbct, frame=one_frame)
        is_proved = regs < 2 and (names_plan or (plan_is_clear and (regs or len(rounds) == 1)))
        truths[cbct] = right | {"cbct": cbct} | ({"registration": f"{cbct} reg0"} if regs else {}), day, is_proved
    if rng.random() < 0.5:
        course.strays(rng.choice(FOLDERS))
    return truths


@pytest.mark.parametrize("seed", range(60))
def test_any_export_gives_the_right_inputs_or_a_refusal_that_names_the_cause(tmp_path, seed):
    rng = random.Random(seed)
    courses = [Course(tmp_path, patient) for patient in ("ID-4711", "ID-0815")[: rng.randint(1, 2)]]
    for course, truths in [(course, add_course(course, rng)) for course in courses]:
        cases = course.cases(dose=True)
        assert cases.keys() == truths.keys()
        for name, (right, shift_mm, is_proved) in truths.items():
            if refusal := cases[name].refusal:
                assert not is_proved and re.search(r"(?s)could be (meant|the planning CT).*\n.* with --\w+", refusal)
                continue
            treatment = read_treatment(cases[name])
            assert course.used(cases[name]) == right
            assert sitk.GetArrayFromImage(treatment.planned_gy) == pytest.approx(sitk.GetArrayFromImage(DOSE))
            assert "registration" not in right or treatment.place == pytest.approx(shift(shift_mm))


@pytest.fixture
def course(tmp_path):
    course = Course(tmp_path / "in").planning()
    course.scan("cbct", "20240311")
    return course


def found(case, name):
    return [check.verdict for check in case.checks if check.name == name]


def test_a_complete_export_has_no_finding(course):
    course.reg("reg", "cbct", "ct", 3)
    course.strays()
    assert course.case().verdict == "pass" and not course.case().notes


@pytest.mark.parametrize("sop_class", ["1.2.246.352.70.1.70", "1.2.3.4.5"])
def test_a_makers_own_plan_class_is_a_plan_like_any_other(course, sop_class):
    course.plan("ct rp", "ct rs", "ct", approved="20240305", SOPClassUID=sop_class)
    course.plan("spare", "ct rs", "ct")
    course.dose("spare dose", "spare", "ct")
    assert course.used(course.case())["plan"] == "ct rp"


def test_a_folders_name_never_outranks_a_reference_or_an_option(course):
    course.planning("replan", "20240305", place="ct_replan")
    assert "2 series could be the planning CT" in course.case().refusal
    assert course.used(course.case(series=uid_of("ID-4711", "replan", "series")))["plan"] == "replan rp"
    course.reg("reg", "cbct", "replan", 3)
    assert course.used(course.case())["ct"] == "replan" and course.case().verdict == "pass"
    assert course.used(course.case(series=uid_of("ID-4711", "ct", "series")))["ct"] == "ct"


def test_dates_choose_a_replan_only_once_it_is_approved_and_say_so(course):
    course.plan("ct rp", "ct rs", "ct", approved="20240302")
    course.planning("replan", "20240305", approved="20240312")
    course.scan("later", "20240313")
    cases = course.cases(dose=True)
    assert cases["cbct"].refusal and course.used(cases["later"])["plan"] == "replan rp"
    assert found(cases["later"], "choice") == ["warn"]


def test_a_plan_that_replaced_another_counts_from_its_approval(course):
    course.plan("ct rp", "ct rs", "ct", approved="20240302")
    earlier = rt.reference("ct rp", RTPlanRelationship="PREDECESSOR")
    course.plan("revised", "ct rs", "ct", approved="20240312", ReferencedRTPlanSequence=earlier)
    course.dose("revised dose", "revised", "ct")
    course.scan("later", "20240313")
    plans = {name: course.used(case)["plan"] for name, case in course.cases(dose=True).items()}
    assert plans == {"cbct": "ct rp", "later": "revised"}


def test_a_rejected_plan_is_used_only_if_it_is_named(course):
    rejected = course.plan("ct rp", "ct rs", "ct", ApprovalStatus="REJECTED")
    assert "rejected" in course.case().refusal
    course.plan("approved", "ct rs", "ct", approved="20240305")
    assert "No dose belongs to the plan" in course.case().refusal
    assert found(course.case(rtplan=rejected), "plan") == ["warn"]


def test_doubts_about_a_plan_or_its_dose_are_findings(course):
    course.plan("spare", "ct rs", "ct")
    assert "only this one has a dose" in course.case().reasons[0]
    course.plan("spare", "ct rs", "ct", PlanIntent="MACHINE_QA")
    course.dose("ct rd", "ct rp", "ct", ReferencedRTPlanSequence=[])
    assert "refers to no plan" in course.case().reasons[0]
    course.scan("cbct", "20240311", plan="not exported")
    assert "refers to another plan" in " ".join(course.case().reasons)
    assert "not the one that the plan" in " ".join(course.case(rtstruct=course.structures("draft", "ct")).reasons)


def test_a_structure_set_of_another_series_is_a_finding(course):
    course.structures("ct rs", "another phase", frame="ct")
    assert found(course.case(), "structure_set") == ["warn"]
    for path in (course.plan("ct rp", "ct rs", "ct"), course.dose("ct rd", "ct rp", "ct")):
        path.unlink()
    assert not course.case(dose=False).structure_set and "No contours" in course.case(dose=False).reasons[0]


def test_a_structure_set_needs_no_series_reference(course):
    dataset = pydicom.dcmread(path := course.structures("ct rs", "ct"))
    del dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    dataset.save_as(path)
    course.plan("ct rp", "ct rs", "ct").unlink()
    assert course.used(case := course.case(dose=False))["structure_set"] == "ct rs" and case.verdict == "pass"


@pytest.mark.parametrize(
    ("date", "attributes", "name", "verdicts"),
    [
        ("20240311", {"PatientName": "Roe^Mary"}, "patient_identity", ["warn"]),
        ("20240311", {"PatientName": "DOE^J"}, "patient_identity", []),
        ("20241011", {}, "ct_age", ["warn"]),
        ("20290311", {}, "ct_age", ["fail"]),
        ("20240211", {}, "ct_age", ["warn"]),
        ("20240311", {"PatientPosition": "FFS"}, "patient_position", ["warn", "warn"]),
        ("20240311", {"LossyImageCompression": "01"}, "lossy", ["warn"]),
    ],
)
def test_what_the_headers_put_in_doubt_is_a_finding(course, date, attributes, name, verdicts):
    course.scan("cbct", date, **attributes)
    assert found(course.case(), name) == verdicts


def test_a_plan_for_another_position_is_a_finding_and_one_without_takes_the_scans(course):
    course.plan("ct rp", "ct rs", "ct", position="FFP")
    assert "position FFP, and the planning CT HFS" in course.case().reasons[0]
    dataset = pydicom.dcmread(path := course.plan("ct rp", "ct rs", "ct"))
    del dataset.PatientSetupSequence
    dataset.save_as(path)
    assert course.case().verdict == "pass" and read_treatment(course.case()).beams[0].position == "HFS"


def test_a_registration_belongs_to_the_images_that_it_refers_to(course):
    for name, date in ("cbct", "20240311"), ("second", "20240311"), ("third", "20240312"):
        course.scan(name, date, frame="linac")
    course.reg("first", "cbct", "ct", 1, frame="linac")
    course.reg("other", "second", "ct", 2, frame="linac")
    shifts = {name: case.cbct_to_ct and case.cbct_to_ct[0][3] for name, case in course.cases(dose=True).items()}
    assert shifts == {"cbct": 1, "second": 2, "third": None}
    course.reg("bare", "third", "ct", 3, frame="linac", by_images=False)
    cases = course.cases(dose=True)
    assert found(cases["third"], "choice") == ["warn"] and cases["second"].cbct_to_ct[0][3] == 2


def test_an_online_and_an_offline_registration_are_listed_until_one_is_chosen(cli, course, tmp_path):
    online = course.reg("online", "cbct", "ct", 1, ContentLabel="ONLINE")
    course.reg("offline", "cbct", "ct", 2, ContentLabel="OFFLINE")
    (listed,) = json.loads(cli("inspect", course.folder, "--json").out)["cases"]
    shown, refused = cli("inspect", course.folder), cli("dose", course.folder, "--out", tmp_path / "out")
    for text in (listed["dose_problem"], shown.out + shown.err, refused.err):
        assert all(word in text for word in ("ONLINE", "OFFLINE", "--reg"))
    assert course.used(course.case(reg=online))["registration"] == "online"
    with pytest.raises(InputError, match="links no CBCT"):
        course.case(reg=course.reg("of another day", "other", "ct", 3))


def test_ambiguity_stops_its_own_case_and_no_other(course):
    course.planning("replan", "20240305")
    course.scan("linked", "20240312")
    course.reg("reg", "linked", "replan", 1)
    cases = course.cases(dose=True)
    assert re.search(r"(?s)planning CT.*\n.*2024-03-01.*2024-03-05", cases["cbct"].refusal)
    assert cases["linked"].verdict == "pass"


def test_an_object_that_cannot_be_read_never_stops_the_others(course):
    path = course.plan("cut", "other", "elsewhere")
    path.write_bytes(path.read_bytes()[:-200])
    assert course.used(course.case())["plan"] == "ct rp" and found(course.case(), "unread_files") == ["warn"]


@pytest.mark.parametrize(
    ("marks", "expected_mm", "verdicts"),
    [
        ({"AcqIsocenter": 30, "InitLaserIso": 2, "InitMatchIso": 1}, 1, ["warn"]),
        ({"AcqIsocenter": 30, "InitLaserIso": 2}, 2, ["warn"]),
        ({"AcqIsocenter": 2.2, "InitLaserIso": 2}, 2, []),
        ({"AcqIsocenter": 30}, 30, []),
    ],
)
def test_the_treatments_isocentre_outranks_the_scans_own(course, marks, expected_mm, verdicts):
    course.structures("own", "cbct", drawn=[(name, "", [np.array([[mm, 0, 0]])]) for name, mm in marks.items()])
    assert course.case().cbct_isocentre_mm == (expected_mm, 0, 0) and found(course.case(), "isocentre") == verdicts


@pytest.mark.parametrize("lister", ["registration", "structure set"])
def test_a_cbct_that_has_not_all_arrived_is_a_finding(course, lister):
    if lister == "registration":
        course.reg("reg", "cbct", "ct", 1, count=9)
    else:
        dataset = pydicom.dcmread(path := course.structures("own", "cbct"))
        study = dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
        study.RTReferencedSeriesSequence[0].ContourImageSequence = images("cbct", count=9)
        dataset.save_as(path)
    assert "has 6 of the 9 images" in course.case().reasons[0]


def test_fractions_with_a_ct_each_are_one_patient(tmp_path):
    for seed, (patient, day, role) in enumerate(np.ndindex(2, 3, 2)):
        (folder := tmp_path / f"P{patient}" / f"fx{day}").mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(marker_image(seed=seed), folder / ("cbct.nii", "ct.nii")[role])
    patients = [case.patient for case in find_cases(tmp_path, need_ct=True)]
    assert len({*patients[:3]}) == len({*patients[3:]}) == 1 and len({*patients}) == 2


def test_a_patients_label_is_no_digest_of_their_id(tmp_path):
    """A digest of a number falls to counting. Here two exports of one ID have nothing else in common."""
    labels = []
    for name in "ab":
        Course(tmp_path / name, "1234567").scan(name, "20240311", StudyInstanceUID=uid_of(name))
        labels += [
            find_cases(tmp_path / name, need_ct=False)[0].patient,
            cbct2ct.inspect(tmp_path / name).series[0].patient,
        ]
    assert not {*labels[:2]} & {*labels[2:]} and "1234567" not in "".join(labels)


def test_a_draft_never_wins_over_a_plan_that_was_approved_again_later(tmp_path):
    course = Course(tmp_path).planning(RTPlanDate="20240305", approved="20240420")
    course.scan("cbct", "20240401")
    course.plan("draft", "ct rs", "ct", ApprovalStatus="UNAPPROVED", RTPlanDate="20240304")
    course.dose("draft rd", "draft", "ct")
    assert "2 plans could be meant" in course.case().refusal


@pytest.mark.parametrize("place", ["a", "z"])
def test_a_copy_that_says_rejected_counts_wherever_it_lies(tmp_path, place):
    course = Course(tmp_path)
    course.plan("ct rp", "ct rs", "ct", ApprovalStatus="REJECTED", place=place)
    course.planning(approved="20240305").scan("cbct", "20240401")
    assert "rejected" in course.case().refusal


def test_copies_of_slices_do_not_make_up_for_missing_ones(tmp_path):
    course = Course(tmp_path).planning()
    for place in ("one", "two"):
        course.scan("cbct", "20240401", place=place, image=marker_image())
    course.reg("reg", "cbct", "ct", 3, count=9)
    assert "6 of the 9 images" in " ".join(course.case().reasons)


@pytest.mark.parametrize("name", ["JaneDoe", "DOEJ", "Jane", "004711", "x_doe-j"])
def test_a_name_that_is_run_together_is_masked_too(name):
    person = Person.of("ID-4711", "Doe^Jane", "")
    assert "***" in without_identities(name, [person]) and without_identities("does Janet", [person]) == "does Janet"


@pytest.mark.parametrize(
    "visits",
    [("2024_03_11", "2024_03_18"), ("CBCT1", "CBCT2"), ("F1", "F2"), ("11.03.2024", "18.03.2024"), ("pre", "post")],
)
def test_the_visits_in_one_folder_are_one_patient(visits):
    keys = [patient_key(Path(patient, visit, "cbct.nii")) for patient in ("HN001", "HN002") for visit in visits]
    assert keys[0] == keys[1] != keys[2] == keys[3]
