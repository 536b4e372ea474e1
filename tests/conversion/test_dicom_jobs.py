"""From a clinic's export, through a bundle, and back to DICOM."""

import hashlib
import json

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import dicom_files
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.prepare import prepare
from small_jobs import marked_scan, voxels


def read_with_itk(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("position", dicom_files.ORIENTATIONS)
def test_a_marker_keeps_its_place(run, identity, tmp_path, position, seed):
    rng = np.random.default_rng([seed, *position.encode()])
    scan, inside, _ = marked_scan(tuple(np.round(rng.uniform(1.5, 4, 3), 3)), seed=seed)
    scan.SetOrigin(np.round(rng.uniform(-400, 400, 3), 2))
    scan[[int(index) for index in rng.choice(np.argwhere(inside))[::-1]]] = 9000
    dicom_files.write_series(tmp_path / "in", dicom_files.as_position(scan, position), shuffle=seed)
    for name, bundle in (("trained", run), ("identity", identity)):
        (outcome,) = convert(tmp_path / "in", bundle=bundle, out=tmp_path / name)
        written = read_with_itk(outcome.folder / "dicom")
        assert dicom_files.marker_mm(written) == pytest.approx(dicom_files.marker_mm(scan), abs=0.01)
        dicom_files.assert_same_image(written, sitk.ReadImage(outcome.folder / "sct.nii.gz"), hu=0.5, mm=0.01)
    difference = sitk.GetArrayFromImage(sitk.DICOMOrient(written, "LPS")) - sitk.GetArrayFromImage(scan)
    assert np.abs(difference[inside]).max() <= 1


def test_a_zipped_export_converts_with_provenance_and_no_name_in_the_logs(cli, identity, tmp_path):
    for day, kind in enumerate(["ct", "cbct", "cbct"]):
        dicom_files.write_series(tmp_path / "in", marked_scan(seed=day)[0], kind=kind, name=f"day {day}")
    archive, site, out = (
        dicom_files.zip_folder(tmp_path / "in", tmp_path / "in.zip"),
        tmp_path / "site.yaml",
        tmp_path / "out",
    )
    site.write_text("station: CTSIM1")
    result = cli("convert", archive, "--bundle", identity, "--out", out, "--site", site)
    folders = sorted(out.glob("*/dicom"))
    assert result.status == 0 and len(folders) == 2
    written = pydicom.dcmread(next(folders[0].iterdir()))
    assert written.PatientID == "ID-4711" and written.StationName == "CTSIM1"
    assert hashlib.sha256((identity / "models" / "model.pt").read_bytes()).hexdigest() in written.DerivationDescription
    texts = [result.out, result.err, *(path.read_text() for path in out.rglob("*") if path.suffix in (".json", ".csv"))]
    assert not any("ID-4711" in text or "Doe" in text for text in texts)
    assert "CTSIM1" in (folders[0].parent / "report.html").read_text()
    site.write_text("station: CTSIM2")
    rerun = cli("convert", archive, "--bundle", identity, "--out", out, "--site", site, "--json")
    assert [row["status"] for row in json.loads(rerun.out)] == ["done", "done"]


@pytest.mark.parametrize(("link", "start"), [("none", "search"), ("registration", "given"), ("shared frame", "given")])
def test_prepare_takes_an_export_and_starts_from_its_link(tmp_path, link, start):
    ct = generate_patient("pelvis", 4, spacing_mm=(3, 3, 3), length_mm=150)
    ct.SetOrigin(np.add(ct.GetOrigin(), (20, -150, 400)))
    pair = simulate_pair(ct, 4, pixel_mm=3.0, length_mm=60, field_radius_mm=220)
    cbct_to_ct = np.eye(4)
    cbct_to_ct[:3, 3] = pair.cbct_to_ct.TransformPoint((0, 0, 0))
    if link == "shared frame":
        pair.cbct.SetOrigin(pair.cbct.GetOrigin() + cbct_to_ct[:3, 3])
    if link == "registration":
        dicom_files.save(
            [dicom_files.registration({"cbct": cbct_to_ct, "ct": np.eye(4)}, registered="ct")], tmp_path / "in"
        )
    dicom_files.write_series(tmp_path / "in", ct, kind="ct")
    dicom_files.write_series(tmp_path / "in", pair.cbct, frame="ct" if link == "shared frame" else None)
    (outcome,) = prepare(tmp_path / "in", bundle="head_neck", out=tmp_path / "out").outcomes
    assert outcome.record["registration"]["start"] == start
    registered, mask = (voxels(outcome.folder / f"reference_{name}.nii.gz") for name in ("ct", "mask"))
    assert np.abs(registered - sitk.GetArrayFromImage(pair.ct))[mask > 0].mean() < 12
