import itertools
import re
import subprocess
import sys
from io import BytesIO

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError
from cbct2ct.report.conversion import conversion_page
from cbct2ct.report.gallery import CASES_SHOWN, Gallery
from cbct2ct.report.pages import Patient
from cbct2ct.report.pictures import cut, difference_png, slice_png, views_through
from cbct2ct.report.review import ReviewEntry, pair_png, review_page
from cbct2ct.store.results import ConversionResult

MARKUP = "<script>alert(1)</script>{{ 7*7 }}"


def marked():
    """120 mm wide, 80 mm deep and 60 mm long, with a block of bone at the patient's left, front and head."""
    values = np.zeros((20, 40, 120), np.float32)
    values[14:18, 4:10, 85:100] = 1000
    image = sitk.GetImageFromArray(values)
    image.SetSpacing((1, 2, 3))
    return image


def pixels(png):
    return np.asarray(Image.open(BytesIO(png)).convert("RGB")).astype(int)


@pytest.mark.parametrize(
    ("plane", "shape", "row", "column"),
    [("axial", (240, 360), 42, 277), ("coronal", (180, 360), 36, 277), ("sagittal", (270, 360), 54, 63)],
)
def test_pictures_are_radiological_and_to_scale_in_any_axis_order(plane, shape, row, column):
    pictures = set()
    for axes in itertools.permutations(["LR", "PA", "SI"]):
        for orientation in itertools.product(*axes):
            image = sitk.DICOMOrient(marked(), "".join(orientation))
            pictures.add(slice_png(cut(image, views_through(image, [plane], above=500)[0])))
    (picture,) = map(pixels, pictures)
    assert picture.shape[:2] == shape
    assert np.argwhere(picture[:, 25:-25, 0] == 255).mean(axis=0) == pytest.approx((row, column - 25), abs=1.5)


def test_the_viewers_left_is_lettered_r_and_the_right_l():
    air = marked() * 0 - 1000
    ink = pixels(slice_png(cut(air, views_through(air, ["axial"], above=0)[0])))[..., 0] > 128
    left, right = (half[np.ix_(half.any(axis=1), half.any(axis=0))] for half in np.hsplit(ink, 2))
    assert left[0].sum() > left[-1].sum()  # An R has its bar on top, an L at the foot.
    assert right[0].sum() < right[-1].sum()


def test_a_positive_difference_is_red_and_none_is_white():
    image = marked()
    picture = pixels(difference_png(cut(image, views_through(image, ["axial"], above=500)[0]), limit_hu=200))
    assert picture[42, 277, 0] > picture[42, 277, 2] + 50
    assert picture[200, 100].min() > 250


def test_the_conversion_page_is_self_contained_and_keeps_text_as_text():
    checks = [Check("name", "warn", MARKUP), Check("name", "pass", MARKUP, note=True)]
    record = ConversionResult(case=MARKUP, checks=checks, bundle=MARKUP, body_mask=MARKUP)
    images = {"cbct": marked() - 100, "sct": sitk.DICOMOrient(marked(), "IRA"), "doubt": marked() > 1000}
    page = conversion_page(record, patient=Patient(MARKUP), **images)
    assert page.count("<script") == 2 and page.count("&lt;script&gt;alert(1)&lt;/script&gt;{{ 7*7 }}") == 9
    assert "src=" not in page and "http:" not in page and "https:" not in page
    assert page.count("not a medical device") == 1


def test_an_overlay_is_grey_where_the_pair_agrees_whatever_the_cbcts_offset():
    ct, body = marked(), marked() > 1000
    body[10:110, 2:38, :] = 1
    red, green, blue = pixels(pair_png(ct - 280, ct, body)).transpose(2, 0, 1)
    outline = (red == 255) & (blue == 0)
    assert outline.any() and (red == green)[~outline].all()
    shifted = sitk.CyclicShift(ct, (-30, 12, -6))
    red, green, _ = pixels(pair_png(ct, shifted, body)).transpose(2, 0, 1)
    assert (red - green).max() > 100
    assert pair_png(ct, ct, body * 0)
    with pytest.raises(InputError, match="registered CT is not on the grid"):
        pair_png(ct, ct[1:], body)


def test_the_review_shows_left_out_cases_first_and_then_the_worst():
    cases = [("given", None, "pass"), ("good", 0.9, "pass"), ("poor", 0.0, "warn"), ("out", 0.95, "fail")]
    page = review_page([ReviewEntry(c, "train", MARKUP, verdict, s, [MARKUP], None) for c, s, verdict in cases])
    assert re.findall(r"<h3>(\w+)", page) == ["out", "poor", "good", "given"]
    assert "3 kept, 1 left out" in page and "similarity 0.00" in page and "<script" not in page


def test_the_review_says_how_to_correct_each_pair():
    entries = [ReviewEntry(name, None, None, "warn", 0.7, [], None, {name}) for name in ("body_mask", "similarity")]
    mask, fit = review_page(entries).split("<section>")[1:]
    assert "your own mask" in mask and "your own transform" in fit and "your own mask" not in fit


def test_the_gallery_keeps_only_slices_of_only_the_worst_cases():
    gallery, image = Gallery(), marked()
    for mae in np.random.default_rng(0).permutation(20):
        gallery.offer(str(mae), mae, {"CT": image}, image > 0)
    assert [exhibit.mae_hu for exhibit in gallery.exhibits] == list(range(19, 19 - CASES_SHOWN, -1))
    assert all(view["CT"].values.base is None for view in gallery.exhibits[0].views)


def test_daily_pages_and_scores_load_nothing_heavy():
    code = (
        "import sys, cbct2ct.report.conversion, cbct2ct.report.review, cbct2ct.workflows.evaluate;"
        "assert not {'matplotlib', 'torch', 'monai'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
