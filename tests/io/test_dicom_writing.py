import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from cbct2ct import __version__
from cbct2ct.cases.find import find_cases
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.dicom.writer import series_checks, write_ct_series
from cbct2ct.io.images import Scan, read_image
from cbct2ct.io.site import Site, read_site
from dicom_files import ORIENTATIONS, assert_same_image, ct_slices, marker_image, save

WEIGHTS = "0123456789abcdef" * 4


def export(folder, image=None, site=None, slices=None):
    """Write `image` as the synthetic CT of a CBCT, and return the written datasets."""
    save(slices or ct_slices(image), folder / "source")
    (case,) = find_cases(folder / "source", need_ct=False)
    image = read_image(case.cbct) if image is None else image
    write_ct_series(image, folder / "out", source=case.cbct, weights_sha256=WEIGHTS, site=site or Site())
    return [pydicom.dcmread(path) for path in sorted((folder / "out").iterdir())]


def read_with_itk(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)


def errors(dicom_errors, folder):
    return [line for path in sorted(folder.iterdir())[:2] for line in dicom_errors(path)]


def awkward(position):
    return marker_image(position, spacing=(1 / 3, 2 / 3, 7 / 3), origin=(-1000 / 3, 1e-7 / 3, -4000 / 3)) * 0.77


@pytest.mark.parametrize("position", ORIENTATIONS)
def test_simpleitk_reads_it_back(tmp_path, position):
    written = export(tmp_path, awkward(position))
    assert_same_image(read_with_itk(tmp_path / "out"), awkward(position), hu=0.5, mm=0.001)
    assert (written[0].PatientPosition, tuple(written[0].ImageOrientationPatient)) == (position, ORIENTATIONS[position])


@pytest.mark.parametrize("position", ORIENTATIONS)
def test_dcm2niix_reads_it_back_and_dciodvfy_finds_no_error(tmp_path, tool, dicom_errors, position):
    export(tmp_path, awkward(position), Site(kvp=120) if position == "HFS" else None)
    assert errors(dicom_errors, tmp_path / "out") == []
    assert tool("dcm2niix", "-o", tmp_path, "-f", "back", tmp_path / "out").returncode == 0
    assert_same_image(read_image(tmp_path / "back.nii"), awkward(position), hu=0.5, mm=0.01)


def test_it_is_a_new_derived_series_of_the_same_patient_study_and_frame(tmp_path):
    slices = ct_slices(SpecificCharacterSet="ISO_IR 192", PatientName="Müller^Żaneta", StationName="LINAC1", KVP=125)
    slices[0].add_new(0x00090010, "LO", "PRIVATE")
    written, source = export(tmp_path, slices=slices), slices[0]
    one = written[0]
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "StudyDate", "FrameOfReferenceUID"):
        assert one[keyword].value == source[keyword].value
    assert len({each.SOPInstanceUID for each in written + slices}) == 12
    assert {each.SeriesInstanceUID for each in written} == {one.SeriesInstanceUID} != {source.SeriesInstanceUID}
    assert (one.SOPClassUID.name, one.ImageType[0], one.BitsAllocated) == ("CT Image Storage", "DERIVED", 16)
    assert (one.RescaleSlope, one.RescaleIntercept, one.RescaleType) == (1, 0, "HU")
    assert "Synthetic" in one.SeriesDescription
    assert one.RelatedSeriesSequence[0].SeriesInstanceUID == source.SeriesInstanceUID
    assert all(text in one.DerivationDescription for text in (WEIGHTS, __version__, source.SeriesInstanceUID))
    assert not any(element.is_private for element in one.iterall())
    assert (one.Manufacturer, one.StationName, one.KVP) == ("cbct2ct", "cbct2ct", None)
    assert len(find_cases(tmp_path, need_ct=False)) == 1, "the result is not taken for another CBCT"


def test_it_says_that_it_is_synthetic_and_keeps_what_the_source_says_of_itself(tmp_path, dicom_errors):
    said = {"PatientIdentityRemoved": "YES", "DeidentificationMethod": "PS3.15 basic", "LossyImageCompression": "01"}
    one = export(tmp_path, slices=ct_slices(**said))[0]
    assert {keyword: one.get(keyword) for keyword in said} == said and one.SyntheticData == "YES"
    assert errors(dicom_errors, tmp_path / "out") == []


@pytest.mark.filterwarnings("ignore")
def test_the_source_s_flaws_are_not_passed_on(tmp_path, dicom_errors, monkeypatch):
    monkeypatch.setattr(pydicom.config.settings, "writing_validation_mode", pydicom.config.IGNORE)
    monkeypatch.setattr(pydicom.config.settings, "reading_validation_mode", pydicom.config.IGNORE)
    flaws = {"PatientWeight": "70.123456789012345678", "PatientSex": "female", "PatientBirthDate": "1950-01-02"}
    flaws |= {"StudyInstanceUID": "63b4b5296cbc", "SeriesInstanceUID": "72c33866", "StudyID": "x" * 30}
    one = export(tmp_path, slices=ct_slices(**flaws, FrameOfReferenceUID="", PatientPosition=""))[0]
    assert (str(one.PatientWeight), one.PatientSex, one.PatientBirthDate) == ("70.1234567890124", "F", "19500102")
    checks = series_checks(marker_image(), find_cases(tmp_path / "source", need_ct=False)[0].cbct.series, None)
    said = " ".join(check.message for check in checks)
    assert all(flaw in said for flaw in ("no valid StudyInstanceUID", "no patient position", "StudyID is not valid"))
    assert errors(dicom_errors, tmp_path / "out") == []


def test_values_are_rounded_then_clipped(tmp_path):
    image = marker_image()
    for x, hu in enumerate((-0.6, 0.6, 1e6, -1e6, 32767.6)):
        image[x, 0, 0] = hu
    assert export(tmp_path, image, slices=ct_slices())[0].pixel_array[0, :5].tolist() == [-1, 1, 32767, -32768, 32767]


@pytest.mark.parametrize("code", ["LPI", "PLS", "RSA", "ILP"])
def test_flipped_and_permuted_axes_are_written_axially_without_interpolation(tmp_path, code):
    written = export(tmp_path, sitk.DICOMOrient(marker_image(), code), slices=ct_slices())
    assert written[0].ImageOrientationPatient[2] == written[0].ImageOrientationPatient[5] == 0
    assert_same_image(read_with_itk(tmp_path / "out"), marker_image())


@pytest.mark.parametrize("angles", [(0, 0.1, 0), (0, 0, 3), (8, -5, 20)])
def test_a_rotated_grid_is_resampled_not_relabelled(tmp_path, angles):
    def ramp(image):
        return sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat32, *grid(image))) @ [30, -40, 100]

    def grid(image):
        return image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()

    tilted = marker_image(size=(40, 30, 12), origin=(-30, -30, -15))
    tilted.SetDirection(Rotation.from_euler("xyz", angles, degrees=True).as_matrix().ravel())
    image = sitk.GetImageFromArray((ramp(tilted) + 9000).astype(np.float32))
    image.CopyInformation(tilted)
    assert export(tmp_path, image)[0].ImageOrientationPatient == [1, 0, 0, 0, 1, 0]
    back = read_with_itk(tmp_path / "out")
    inside = sitk.GetArrayFromImage(sitk.BinaryErode(back > -1000, [2, 2, 2], boundaryToForeground=False)) > 0
    assert np.abs(sitk.GetArrayFromImage(back) - ramp(back) - 9000)[inside].max() <= 0.51
    assert np.count_nonzero(sitk.GetArrayFromImage(back) > -1000) == pytest.approx(40 * 30 * 12, rel=0.01)


def test_what_stops_the_export_leaves_nothing(tmp_path, full_disk):
    image = marker_image()
    image[1, 1, 1] = float("nan")
    with pytest.raises(Cbct2ctError, match="NaN"):
        export(tmp_path, image, slices=ct_slices())
    options = {"source": find_cases(tmp_path, need_ct=False)[0].cbct, "weights_sha256": WEIGHTS, "site": Site()}
    with pytest.raises(Cbct2ctError, match="free disk space"), full_disk(500):
        write_ct_series(marker_image(), tmp_path / "out", **options)
    with pytest.raises(InputError, match="not empty"):
        write_ct_series(marker_image(), tmp_path / "source", **options)
    with pytest.raises(InputError, match="is not DICOM"):
        write_ct_series(marker_image(), tmp_path / "out", **options | {"source": Scan(tmp_path / "a.nii")})
    save(ct_slices(patient="someone else"), tmp_path / "source")
    with pytest.raises(InputError, match="changed after it was listed"):
        write_ct_series(marker_image(), tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_site_sets_the_scanner(tmp_path):
    (tmp_path / "site.yaml").write_text(
        "Maker: Philips\r\nmodel: Big Bore\r\nstation: 0123\r\nkVp: 120 kV", "utf-8-sig"
    )
    site = read_site(tmp_path / "site.yaml")
    one = export(tmp_path, site=site)[0]
    assert (one.Manufacturer, one.ManufacturerModelName, one.StationName, one.KVP) == (
        "Philips",
        "Big Bore",
        "0123",
        120,
    )
    assert "Philips Big Bore, station 0123, 120 kVp" in site.density_table()["note"]
    assert "names no real scanner" in read_site(None).density_table()["note"]
    assert len(find_cases(tmp_path, need_ct=False)) == 1
    assert find_cases(tmp_path, need_ct=False)[0].ct is None, "nor is the result taken for a planning CT"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("staton: CT1", "line 1: 'staton' is not a setting"),
        ("model: a\nModel: b", "line 2: model is set twice"),
        ("station: a-name-of-17-char", "1 to 16 plain ASCII"),
        ("model: a\\b", "without a backslash"),
        ("kvp: high", "Give a number of kV"),
        ("kvp: 120000", "from 20 to 300"),
        ("station:", "has no value"),
        ("station: [a, b]", "takes one value"),
        ("station: a: b", "not valid YAML at line 1"),
        ("station = CT1", "not a site file"),
        ("format_version: 1", "sets nothing"),
        ("format_version: 2", "only 1 is known"),
    ],
)
def test_a_bad_site_file_is_refused(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_site(tmp_path / "site.yaml")
