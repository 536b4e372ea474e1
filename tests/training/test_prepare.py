import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from monai.data import load_decathlon_datalist

from cbct2ct.cases.case import Case
from cbct2ct.cases.find import find_cases
from cbct2ct.errors import InputError
from cbct2ct.io.images import Scan
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.store.datalist import read_datalist, split_by_patient
from cbct2ct.transforms import CropAroundBodyd, ResampleSlicesd, Windowd
from cbct2ct.transforms.keys import to_image, to_meta_tensor
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.evaluate import evaluate
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train
from small_jobs import COARSE, TINY, as_options, marked_scan, voxels


def case(name, patient, scanner="A", split=None):
    return Case(name=name, cbct=Scan(Path(name)), ct=None, patient=patient, scanner=scanner, split=split)


def write_pair(folder, **images):
    folder.mkdir(parents=True)
    for role, image in images.items():
        sitk.WriteImage(image, folder / f"{role}.nii")


def aligned_manifest(folder, cbct, ct):
    write_pair(folder / "one", cbct=cbct, ct=ct)
    (folder / "pairs.csv").write_text("case,cbct,ct,aligned\none,one/cbct.nii,one/ct.nii,yes\n")
    return folder / "pairs.csv"


def test_the_split_has_the_papers_counts_and_follows_the_seed():
    cases = [case(f"c{n}", f"p{n}", "Elekta" if n < 49 else "Varian") for n in range(228)]
    splits = split_by_patient(cases, 0)
    assert Counter(splits.values()) == {"train": 136, "val": 46, "test": 46}
    assert Counter(splits[f"c{n}"] for n in range(49)) == {"train": 29, "val": 10, "test": 10}
    assert splits == split_by_patient(cases[::-1], 0) != split_by_patient(cases, 1)


def test_a_patient_stays_in_one_split_and_a_given_split_wins():
    cases = [case(f"c{n}", f"p{n // 3}", "AB"[n % 2], "test" if n == 0 else None) for n in range(30)]
    for seed in range(20):
        splits = split_by_patient(cases, seed)
        assert all(splits[f"c{n}"] == splits[f"c{n - n % 3}"] for n in range(30)) and splits["c2"] == "test"
    assert split_by_patient(cases[3:6], 0) == dict.fromkeys(["c3", "c4", "c5"], "train")


def test_a_growing_cohort_keeps_its_splits_and_its_shares():
    cases, earlier = [case(f"c{n}", f"p{n}") for n in range(40)], {}
    for count in range(1, 41):
        splits = {f"p{name[1:]}": split for name, split in split_by_patient(cases[:count], 0, earlier).items()}
        assert earlier.items() < splits.items()
        earlier = splits
    assert Counter(earlier.values()) == {"train": 24, "val": 8, "test": 8}


def cohort_of(manifest, folder, numbers, *, name="c", split=""):
    scans = [[str(manifest.with_name(f"Secret{n}_{role}.nii")) for role in ("cbct", "ct")] for n in numbers]
    rows = [
        {"case": f"{name}{n}", "cbct": cbct, "ct": ct, "aligned": "yes", "split": split}
        for n, (cbct, ct) in zip(numbers, scans, strict=True)
    ]
    write_csv(folder / "cohort.csv", rows)
    return folder / "cohort.csv"


def test_prepare_keeps_the_splits_of_earlier_patients_under_any_seed(manifest, tmp_path):
    options = {"bundle": "cervical_pelvis", "out": tmp_path / "out"}
    first = prepare(cohort_of(manifest, tmp_path, range(4)), **options, overrides=COARSE).splits
    later = prepare(cohort_of(manifest, tmp_path, range(6)), **options, overrides=COARSE | {"seed": 5}).splits
    assert set(first.values()) == {"train", "val", "test"} and first.items() < later.items()


def test_evaluate_knows_which_patients_the_weights_saw_under_any_name(manifest, run, tmp_path):
    cohort = cohort_of(manifest, tmp_path, [0, 2, 4], name="new", split="test")
    convert(cohort, bundle=run, out=tmp_path / "out")
    result = evaluate(tmp_path / "out", cohort)
    assert sorted(result.skipped) == ["new0", "new2"] and result.summary()["mae_hu"].count == 1
    assert "trained or validated on" in " ".join(result.reasons)


def test_a_cohort_that_was_half_prepared_again_is_not_trained_on(manifest, prepared, tmp_path):
    folder = shutil.copytree(prepared, tmp_path / "data")
    overrides = COARSE | {"window_hu": [-1000, 100]}
    prepare(manifest, bundle="cervical_pelvis", out=folder, overrides=overrides)
    shutil.copy(prepared / "datalist.json", folder)  # It is written last, so Ctrl-C leaves the old one.
    with pytest.raises(InputError, match="prepare"):
        train("cervical_pelvis", data=folder, out=tmp_path / "run", preset="compact", overrides=TINY)


def test_an_unaligned_pair_is_registered_masked_cropped_and_windowed(tmp_path):
    ct = generate_patient("pelvis", 3, spacing_mm=(2, 2, 3), length_mm=180)
    pair = simulate_pair(ct, 3, pixel_mm=2.0, length_mm=60, field_radius_mm=220)
    ct.SetOrigin(np.add(ct.GetOrigin(), (40, -170, 320)))
    write_pair(tmp_path / "in" / "good", cbct=sitk.DICOMOrient(pair.cbct, "RAI"), ct=ct)
    write_pair(tmp_path / "in" / "wrong", cbct=pair.cbct, ct=generate_patient("head", 1, spacing_mm=(2, 2, 3)))
    result = prepare(tmp_path / "in", bundle="cervical_pelvis", out=tmp_path / "out")

    assert [outcome.verdict for outcome in result.outcomes] == ["pass", "fail"]
    assert "The pair is left out" in (tmp_path / "out" / "review.html").read_text()
    (entry,) = load_decathlon_datalist(tmp_path / "out" / "datalist.json", data_list_key="training")
    image, label = (sitk.ReadImage(entry[key]) for key in ("image", "label"))
    assert image.GetSize()[:2] == (400, 400) and image.GetSpacing()[:2] == (1, 1)
    assert image.GetDirection() == (1, 0, 0, 0, 1, 0, 0, 0, 1)
    truth = np.clip(sitk.GetArrayFromImage(sitk.Resample(pair.ct, label, defaultPixelValue=-1000)), -1000, 1500)
    body, attenuation = voxels(entry["body"]) > 0, voxels(entry["label"])
    assert np.abs(1000 * attenuation - 1000 - truth)[body].mean() < 15
    assert attenuation.min() == 0 and attenuation.max() <= 2.5
    behind = np.flatnonzero((truth > -150).any((0, 2))).max() + 5
    assert truth[:, behind:].max() > -700 and not attenuation[:, behind:].any()  # The couch.


def test_offsets_are_removed_from_both_scans_and_said(tmp_path):
    scan, inside, _ = marked_scan()
    manifest = aligned_manifest(tmp_path, scan + 1000, scan + 1024)
    (outcome,) = prepare(manifest, bundle="head_neck", out=tmp_path / "out").outcomes
    assert "CBCT's values were shifted" in outcome.message and "The CT's values were shifted" in outcome.message
    for name in ("reference_cbct", "reference_ct"):
        assert np.abs(voxels(outcome.folder / f"{name}.nii.gz") - sitk.GetArrayFromImage(scan))[inside].max() < 45


def test_what_the_ct_does_not_cover_is_not_trained_on(tmp_path):
    scan = marked_scan()[0]
    (outcome,) = prepare(
        aligned_manifest(tmp_path, scan, scan[:, :, 3:]), bundle="head_neck", out=tmp_path / "out"
    ).outcomes
    assert outcome.record["slices"] == [3, 4, 5, 6, 7] and 0.5 < outcome.record["registration"]["overlap"] < 0.7
    assert not voxels(outcome.folder / "valid.nii")[:3].any()


def test_a_ct_wrongly_called_aligned_is_refused(cli, tmp_path):
    scan, far = marked_scan()[0], marked_scan()[0]
    far.SetOrigin((0, 0, -900))
    result = cli("prepare", aligned_manifest(tmp_path, scan, far), "--bundle", "head_neck", "--out", tmp_path / "out")
    assert result.status == 2 and "one: The CT covers none" in result.err


def test_a_swab_in_the_ct_takes_the_cbcts_values(tmp_path):
    cbct = generate_patient("pelvis", 2, spacing_mm=(2, 2, 3), length_mm=60)
    ct = sitk.Image(cbct)
    ct[113:117, 93:97, 6:14] = 1400
    (outcome,) = prepare(aligned_manifest(tmp_path, cbct, ct), bundle="cervical_pelvis", out=tmp_path / "out").outcomes
    assert outcome.record["replaced_implants_cc"] >= 1.5
    assert np.array_equal(voxels(outcome.folder / "ct.nii"), voxels(outcome.folder / "cbct.nii"))


def test_a_changed_setting_or_file_rebuilds_only_what_it_touches(cli, manifest, prepared, tmp_path):
    source = shutil.copytree(manifest.parent, tmp_path / "in") / manifest.name
    out = shutil.copytree(prepared, tmp_path / "out")

    def statuses(settings):
        result = cli("prepare", source, "--bundle", "cervical_pelvis", "--out", out, "--json", *as_options(settings))
        return [row["status"] for row in json.loads(result.out)]

    assert statuses(COARSE) == ["skipped"] * 6
    ct = sitk.ReadImage(source.parent / "Secret1_ct.nii")
    sitk.WriteImage(ct + 1, source.parent / "Secret1_ct.nii")
    assert statuses(COARSE) == ["skipped", "done"] + ["skipped"] * 4
    assert statuses(COARSE | {"window_hu": [-1000, 900]}) == ["done"] * 6
    assert voxels(out / "Secret0" / "ct.nii").max() <= 1.9


def test_datalists_of_other_programs_and_later_releases_are_refused(manifest, tmp_path):
    for content, message in [
        ("{", "damaged"),
        ("[]", "not written by"),
        ("{}", "not written by"),
        ('{"format_version": 3}', "Upgrade"),
    ]:
        (tmp_path / "datalist.json").write_text(content)
        with pytest.raises(InputError, match=message):
            prepare(manifest, bundle="cervical_pelvis", out=tmp_path)
        assert (tmp_path / "datalist.json").read_text() == content
    with pytest.raises(InputError, match="no prepared data"):
        read_datalist(tmp_path / "nothing")


@pytest.mark.parametrize("seed", range(10))
def test_resampling_and_cropping_keep_every_voxel_in_its_place(seed):
    rng = np.random.default_rng(seed)
    grid = sitk.Image([int(n) for n in (*rng.integers(40, 70, 2), 3)], sitk.sitkFloat32)
    grid.SetSpacing(rng.uniform(0.5, 3, 3))
    grid.SetOrigin(rng.uniform(-200, 200, 3))
    grid.SetDirection(sitk.Euler3DTransform((0, 0, 0), *rng.uniform(-0.2, 0.2, 3)).GetMatrix())

    def ramp(image):
        points = sitk.PhysicalPointSource(
            sitk.sitkVectorFloat32, image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()
        )
        return sum(sitk.VectorIndexSelectionCast(points, axis) * weight for axis, weight in enumerate((1.0, -2.0, 0.5)))

    data = {"image": to_meta_tensor(ramp(grid)), "body": to_meta_tensor(grid == 0)}
    data = CropAroundBodyd(["image"], size=[8, 7], grow=False)(ResampleSlicesd(list(data), pixel_mm=1.3)(data))
    result = to_image(data["image"])
    assert np.abs(sitk.GetArrayFromImage(result - ramp(result))).max() < 0.25
    assert "wider than the crop" in data["checks"][0].message


def test_impossible_settings_and_sizes_are_refused():
    for build, message in [
        (lambda: Windowd("image", window_hu=[0, 100]), "from air"),
        (lambda: ResampleSlicesd("image", pixel_mm=0), "above 0"),
        (lambda: CropAroundBodyd("image", size=[400], grow=True), "two numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            build()
    blank = to_meta_tensor(sitk.Image(8, 8, 2, sitk.sitkUInt8))
    with pytest.raises(InputError, match="voxel size is in mm"):
        ResampleSlicesd("body", pixel_mm=0.001)({"body": blank})
    with pytest.raises(InputError, match="smaller than a pixel"):
        CropAroundBodyd("body", size=[4, 4], grow=True)({"body": blank})


@pytest.mark.parametrize("spacing_mm", [0.88, 1.07])
def test_resampled_air_is_exactly_air(spacing_mm):
    air = sitk.Image(60, 60, 2, sitk.sitkFloat32) - 1000
    air.SetSpacing([spacing_mm] * 3)
    assert (ResampleSlicesd("image", pixel_mm=1.0)({"image": to_meta_tensor(air)})["image"] == -1000).all()


def test_its_own_output_and_copies_of_a_ct_are_not_new_patients(manifest, tmp_path):
    for case, number in [("A", 0), ("B", 1), ("copy", 0)]:
        (tmp_path / case).mkdir()
        for role in ("cbct", "ct"):
            shutil.copy(manifest.parent / f"Secret{number}_{role}.nii", tmp_path / case / f"{role}.nii")
    prepare(manifest, bundle="head_neck", out=tmp_path / "prepared", overrides=COARSE)
    cases = find_cases(tmp_path, need_ct=True)
    assert [(case.name, case.patient) for case in cases] == [("A", "A"), ("B", "B"), ("copy", "A")]


def test_a_second_source_does_not_drop_a_cohort_in_silence(cli, manifest, prepared, tmp_path):
    out, scan = shutil.copytree(prepared, tmp_path / "out"), marked_scan()[0]
    before, options = (out / "datalist.json").read_text(), ["--bundle", "cervical_pelvis", "--out", out]
    assert "holds another cohort" in cli("prepare", aligned_manifest(tmp_path, scan, scan), *options).err
    (tmp_path / "gone.csv").write_text("case,cbct,ct\nSecret0,a.nii,b.nii\n")
    assert "left out: Secret1, Secret2" in cli("prepare", tmp_path / "gone.csv", *options).err
    assert (out / "datalist.json").read_text() == before
