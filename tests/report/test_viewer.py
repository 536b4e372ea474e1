"""The viewer, driven in Chromium and checked against the images that it was given."""

from io import BytesIO

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import dicom_files
import rt_files as rt
from cbct2ct.core.grids import matrix_of, moved
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.io.contents import read_contents
from cbct2ct.report import viewer
from cbct2ct.report.conversion import conversion_page
from cbct2ct.report.pages import Patient
from cbct2ct.store.results import ConversionResult
from structure_files import ellipse

# The patient's left, front and head; and across and down in each plane, with the sign of down.
MARK, PLANES = np.array([30.0, -20, 12]), {"axial": (0, 1, 1), "coronal": (0, 2, -1), "sagittal": (1, 2, -1)}
CT_TO_SCT = matrix_of(sitk.Euler3DTransform((0, 0, 0), 0.02, 0.04, -0.05, (10, 200, -300)))


def volume(function):
    return rt.dose_image(function, size=(61, 51, 21), spacing=(2.0, 2.0, 3.0))


def near_mark(x, y, z, mm=8):
    return np.max([np.abs(x - MARK[0]), np.abs(y - MARK[1]), np.abs(z - MARK[2])], axis=0) <= mm


NOISE = np.random.default_rng(0).integers(-9, 9, (21, 51, 61))
SCT = sitk.Cast(volume(lambda x, y, z: 900 * near_mark(x, y, z) + NOISE), sitk.sitkInt16)
CBCT, CT = volume(lambda x, y, z: -200 + x), volume(lambda x, y, z: 200 + y)
TODAY, PLANNED = volume(lambda x, y, z: 30 + x / 5 + z / 10), volume(lambda *_: 30)
RING = [ellipse(z, mm, centre=MARK[:2]) for z in range(0, 25, 3) for mm in (20, 14)]


def written(path, axes="LPS", patient=None):
    sct, back = sitk.DICOMOrient(SCT, axes), np.linalg.inv(CT_TO_SCT)
    images = {
        "sct": sct,
        "cbct": CBCT,
        "doubt": (sct > 500) * 2,
        "ct": moved(CT, back),
        "doses": (TODAY, moved(PLANNED, back)),
    }
    contours = [Structure("PTV </script> Doe", 1, "PTV", (255, 0, 255), None, tuple(RING))]
    record = ConversionResult(case="day", checks=[])
    path.write_text(
        conversion_page(record, patient=patient or Patient(), ct_to_sct=CT_TO_SCT, contours=contours, **images), "utf-8"
    )
    return path


def shown(page, plane="axial"):
    page.wait_for_selector("#viewer[aria-busy=false]")
    return np.asarray(Image.open(BytesIO(page.locator(f"#{plane}").screenshot())).convert("RGB")).astype(int)


def point_at(page, x, y, plane="axial"):
    """The place under a pixel, and the read-outs there."""
    page.hover(f"#{plane}", position={"x": float(x), "y": float(y)})
    place, *values = page.locator("aside td").all_inner_texts()
    return [float(mm) for mm in place.split(",")], values


def test_it_shows_the_files_in_radiological_orientation_whatever_their_axes(browser, tmp_path):
    for axes in "LPS", "SRA":
        page = browser(written(tmp_path / f"{axes}.html", axes))
        page.select_option("#dose", "none")
        for plane, (across, down, sign) in PLANES.items():
            picture = shown(page, plane)
            inner = np.zeros(picture.shape[:2], bool)
            inner[25:-25, 25:-25] = True
            y, x = np.argwhere((picture.min(axis=2) > 250) & inner).mean(axis=0)
            assert (
                np.sign([x - picture.shape[1] / 2, y - picture.shape[0] / 2]).tolist()
                == np.sign([MARK[across], sign * MARK[down]]).tolist()
            )
            place, values = point_at(page, x, y, plane)
            assert place == pytest.approx(MARK, abs=1) and values[-2] == "neither scan shows this"
            # The ring's two contours, in this plane too.
            columns = np.flatnonzero(picture[int(y) + 2, :, 0] - picture[int(y) + 2, :, 1] > 120)
            found_mm = {round(point_at(page, column, y, plane)[0][across] - MARK[across]) for column in columns}
            assert all(min(abs(abs(mm) - 14), abs(abs(mm) - 20)) <= 1 for mm in found_mm) and len(found_mm) >= 4
            place, values = point_at(page, picture.shape[1] * 0.43, picture.shape[0] * 0.61, plane)
            numbers = [float(text.split()[0]) for text in (*values[:5], values[6])]
            index, today_gy = SCT.TransformPhysicalPointToIndex(place), TODAY.EvaluateAtPhysicalPoint(place)
            assert numbers[0] == SCT[index] and numbers[1:3] == pytest.approx([CBCT[index], CT[index]], abs=4)
            assert numbers[3:] == pytest.approx([today_gy, 30, today_gy - 30], abs=0.04)


def test_each_control_does_what_it_says(browser, tmp_path):
    page = browser(written(tmp_path / "page.html"))
    left, right = (300, 180), (300, 380)

    def colours(**choices):
        for name, value in choices.items():
            page.select_option(f"#{name}", value)
        picture = shown(page)
        return picture[left], picture[right]

    def grey(image, at, level=40, width=400):
        hu = image.EvaluateAtPhysicalPoint(point_at(page, *at[::-1])[0])
        return pytest.approx(np.clip((hu - level) / width + 0.5, 0, 1) * 255, abs=5)

    assert all(np.ptp(colour) > 30 for colour in colours())  # The dose's wash.
    fallen, risen = colours(dose="change")
    assert fallen[2] > fallen[0] + 50 and risen[0] > risen[2] + 50
    assert colours(dose="none")[0][0] == grey(SCT, left)
    assert colours(image="1", window="0 1000")[1][0] == grey(CBCT, right, 0, 1000)
    assert [one[0] for one in colours(mode="split")] == [grey(CBCT, left, 0, 1000), grey(CT, right, 0, 1000)]
    assert colours(mode="blend")[0][0] == grey((CBCT + CT) / 2, left, 0, 1000)
    assert np.ptp(colours(mode="squares") and shown(page)[300, 150:260, 0]) > 90
    assert colours(mode="difference")[0] == pytest.approx(
        (20, 90, 220), abs=8
    ) and "CBCT less Planning CT" in page.inner_text("#caption")

    colours(mode="off", image="0")
    before = shown(page)
    page.check("#doubt")
    page.uncheck("#outline-0")
    after = shown(page)
    assert (before[..., 2] - before[..., 1] > 120).any() and not (after[..., 2] - after[..., 1] > 120).any()
    assert (after[..., 0] - after[..., 2] > 80).sum() > 2000

    start = point_at(page, 200, 200)[0]
    page.mouse.wheel(0, -100)
    page.wait_for_selector("#place:has-text(', 15.0')")
    page.focus("#axial")
    page.keyboard.press("ArrowDown")
    assert point_at(page, 200, 200)[0] == start
    width_mm = point_at(page, 400, 200)[0][0] - start[0]
    page.click("#zoom-in")
    assert point_at(page, 400, 200)[0][0] - point_at(page, 200, 200)[0][0] == pytest.approx(width_mm / 1.5, abs=0.2)
    page.click("#reset")
    page.click("#axial", position={"x": 200, "y": 200})
    assert point_at(page, 100, 100, "coronal")[0][1] == pytest.approx(start[1], abs=1)
    point_at(page, 200, 200)
    page.mouse.down(button="right")
    point_at(page, 250, 200)
    page.mouse.up(button="right")
    assert page.input_value("#width") == "1200"

    assert not page.get_by_text("Signature").is_visible()
    page.emulate_media(media="print")
    assert page.get_by_text("Signature").is_visible() and page.is_visible("#axial") and not page.is_visible("#mode")


def test_a_page_that_would_be_too_large_keeps_fewer_voxels(monkeypatch):
    noisy = rt.dose_image(
        lambda x, y, z: np.random.default_rng(0).normal(0, 30, x.shape), size=(160, 160, 20), spacing=(1, 1, 3)
    )
    layers, box_mm = [viewer.Layer("CBCT", "scan", noisy)], viewer.tissue_box_mm(noisy)
    assert not viewer.scene(layers, [], box_mm)["thinned"]
    monkeypatch.setattr(viewer, "MOST_PACKED_BYTES", 300_000)
    found = viewer.scene(layers, [], box_mm)
    assert (
        found["thinned"] and found["layers"][0]["shape"] == (20, 80, 80) and len(found["layers"][0]["data"]) < 400_000
    )


@pytest.mark.parametrize("show_names", [True, False])
def test_a_setting_leaves_the_name_off_also_where_a_planner_has_typed_it(tmp_path, show_names):
    (series,) = read_contents(dicom_files.write_series(tmp_path / "scan", PatientBirthDate="19600102")).series
    page = written(tmp_path / "page.html", patient=Patient.of(series, show_names=show_names)).read_text("utf-8")
    assert ("Doe, Jane · ID ID-4711 · born 1960-01-02" in page) == (" Doe" in page) == ("ID-4711" in page) == show_names
