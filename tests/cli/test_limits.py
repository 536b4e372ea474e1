"""Small files that ask for endless work are refused at once. The cap on memory stops a run that is not."""

import resource

import numpy as np
import pytest
import SimpleITK as sitk

import rt_files as rt
from small_jobs import run_module
from structure_files import ellipse, structure_set


def zeros_after_dicm(folder):
    with (folder / "0.dcm").open("wb") as file:
        file.write(bytes(128) + b"DICM")
        file.truncate(600 << 20)
    return ["inspect", folder], "not readable|holds no"


def fine_dose_grid(folder):
    for name in ("a.nii", "b.nii"):
        sitk.WriteImage(rt.dose_image(lambda *_: 50, spacing=(0.05,) * 3, size=(60, 60, 40)), folder / name)
    return ["gamma", folder / "a.nii", folder / "b.nii", "--criteria", "3/3"], "past the limit"


def wide_gamma(folder):
    dose = rt.saved(rt.dose(rt.dose_image(lambda *_: 50, spacing=(0.5,) * 3)), folder / "rd")
    return ["gamma", dose, dose, "--criteria", "3/20"], "past the limit"


def structure_of(*contours):
    def make(folder):
        drawn = structure_set([("PTV", "PTV", contours)], frame="ct", drawn_on="ct")
        dose = rt.dose(rt.dose_image(lambda *_: 50))
        return ["dvh", rt.saved(dose, folder / "rd"), rt.saved(drawn, folder / "rs")], "past the limit"

    return make


@pytest.mark.parametrize(
    "make",
    [
        zeros_after_dicm,
        fine_dose_grid,
        wide_gamma,
        structure_of(*(ellipse(z, 1900) for z in (-1900, 0, 0.2, 0.4, 0.6, 1900))),
        structure_of(np.array([(0, 0, 0), (1e12, 0, 0), (0, 1, 0)])),
    ],
)
def test_it_is_refused_by_name_within_2_gb(tmp_path, make):
    def capped():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)

    arguments, words = make(tmp_path)
    err = run_module("cbct2ct", *arguments, status=2, preexec_fn=capped)[1]
    assert any(word in err for word in words.split("|")) and "Traceback" not in err
