import json
import tarfile

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.cases.find import find_cases
from cbct2ct.errors import InputError
from cbct2ct.io.contents import read_contents
from cbct2ct.io.images import read_image, write_image
from dicom_files import (
    assert_same_image,
    ct_slices,
    marker_image,
    registration,
    save,
    write_export,
    write_series,
    zip_folder,
)


def test_a_mixed_export_is_listed(cli, tmp_path):
    found = json.loads(cli("inspect", write_export(tmp_path), "--json").out)
    kinds = ["CBCT", "CBCT", "dose", "localiser", "plan", "planning CT", "structure set"]
    assert sorted(one["kind"] for one in found["series"]) == kinds
    expected = {"size": [12, 10, 6], "date": "2024-03-01", "position": "HFS", "usable_length_mm": 18, "problem": None}
    assert found["series"][0].items() >= expected.items()
    assert [case["days_between"] for case in found["cases"]] == [10, 11]
    assert found["other_files"] == 2
    plain = cli("inspect", tmp_path)
    assert plain.status == 0 and "Philips Brilliance Big Bore" in plain.out
    assert "ID-4711" not in plain.out + plain.err + json.dumps(found)
    assert "ID-4711" in cli("inspect", tmp_path, "--identify").out


def test_problems_and_ambiguities_are_listed_not_raised(cli, tmp_path):
    write_series(write_export(tmp_path), kind="ct", name="replan")
    save(ct_slices(marker_image(seed=9), name="day 1")[:1], tmp_path)
    (tmp_path / "broken_cbct.nii.gz").write_bytes(b"\x1f\x8b")
    result = cli("inspect", tmp_path)
    assert result.status == 0
    assert all(text in result.out for text in ("conflicting slices", "--series ct=ID", "truncated or damaged"))


def test_blank_ends_are_not_usable(cli, tmp_path):
    image = marker_image(size=(12, 10, 30))
    image[:, :, :3] = -1000
    image[:, :, 11:] = -3024
    write_image(image, write_series(tmp_path, image) / "a.nii")
    assert [one["usable_length_mm"] for one in json.loads(cli("inspect", tmp_path, "--json").out)["series"]] == [24, 24]


@pytest.mark.parametrize("zipped", [False, True])
def test_the_written_manifest_gives_the_same_cases(cli, tmp_path, zipped):
    shift = np.eye(4)
    shift[2, 3] = 40
    source = write_export(tmp_path / "export" / "=scans").parent
    save([registration({"day 2": shift}, registered="ct")], source / "elsewhere")
    source = zip_folder(source, tmp_path / "export.zip") if zipped else source
    assert cli("inspect", source, "--manifest", tmp_path / "m.csv").status == 0
    assert find_cases(tmp_path / "m.csv", need_ct=True) == find_cases(source, need_ct=True)
    again = cli("inspect", source, "--manifest", tmp_path / "m.csv")
    assert again.status == 2 and "may hold your edits" in again.err


def test_nothing_to_list_is_an_error(cli, tmp_path):
    result = cli("inspect", tmp_path)
    assert result.status == 2 and "holds no scans" in result.err
    result = cli("inspect", write_series(tmp_path, kind="ct"), "--manifest", tmp_path / "m.csv")
    assert result.status == 2 and "no cases for a manifest" in result.err


@pytest.fixture
def unpack(real_data, tmp_path):
    def run(name):
        with tarfile.open(real_data / "dicom" / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path / name

    return run


def test_the_real_pair(cli, unpack):
    found = json.loads(cli("inspect", unpack("abdomen"), "--json").out)
    assert [(one["kind"], one["usable_length_mm"]) for one in found["series"][:2]] == [
        ("planning CT", 237),
        ("CBCT", 180),
    ]
    assert [(case["link"], case["problem"]) for case in found["cases"]] == [("shared frame", None)]


def test_real_varian_cbcts(unpack):
    folder = unpack("catphan")
    for name in ("CBCT_3", "Pelvis"):
        files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder / name))
        assert_same_image(read_image(folder / name), sitk.ReadImage(files, sitk.sitkFloat32))
    with pytest.raises(InputError, match="missing 35 slices"):
        read_image(folder / "Pelvis_not_enough")


def test_a_real_aria_registration(unpack):
    (found,) = read_contents(unpack("rt") / "varian_reg").registrations
    fixed, moving = (item.frame_uid for item in sorted(found.items, key=lambda item: abs(item.matrix[2, 3])))
    shift_mm = np.array(found.between_frames(moving, fixed))[:3, 3]
    np.testing.assert_allclose(shift_mm, [-21.0254, 251.3487, 1022.1940], atol=1e-3)
