"""Aligns one planning CT to one CBCT, from files to files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.atomic import atomic_file
from cbct2ct.io.cases import Case, find_cases
from cbct2ct.io.images import read_image, write_image
from cbct2ct.registration.rigid import RigidFit, register_rigid, resample_ct

TRANSFORM_FILE = "transform.h5"
IMAGE_FILE = "ct_on_cbct.nii.gz"


def register(cbct: Path, ct: Path, out: Path, *, series: Sequence[str] = (), overwrite: bool = False) -> RigidFit:
    """Write the rigid transform from CBCT points to CT points, and the CT on the CBCT's grid, into `out`.

    A fit that is not trusted is written too, so that it can be looked at: check `trusted` before using it.
    """
    _check_outputs(out, inputs=(cbct, ct), overwrite=overwrite)
    case = _only_case(cbct, ct, series)
    assert case.ct is not None
    cbct_image, ct_image = read_image(case.cbct), read_image(case.ct)
    fit = register_rigid(cbct_image, ct_image, start=None if case.cbct_to_ct is None else np.array(case.cbct_to_ct))
    ct_on_cbct, _ = resample_ct(ct_image, cbct_image, fit.cbct_to_ct)
    with atomic_file(out / TRANSFORM_FILE) as partial:
        try:
            sitk.WriteTransform(fit.cbct_to_ct, str(partial))
        except RuntimeError as error:
            raise Cbct2ctError(f"Could not write to {out}. Check its permissions and the free disk space.") from error
        write_image(ct_on_cbct, out / IMAGE_FILE)
    return fit


def _check_outputs(out: Path, *, inputs: tuple[Path, ...], overwrite: bool) -> None:
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder for the results.")
    for path in filter(Path.exists, (out / TRANSFORM_FILE, out / IMAGE_FILE)):
        if any(scan.exists() and path.samefile(scan) for scan in inputs):
            raise InputError(f"{path} is one of the scans. Choose another folder for the results.")
        if not overwrite:
            raise InputError(f"{path} already exists. Choose another folder, or replace it with --overwrite.")


def _only_case(cbct: Path, ct: Path, series: Sequence[str]) -> Case:
    cases = find_cases(cbct, need_ct=True, ct=ct, series=series)
    if len(cases) != 1:
        raise InputError(f"{cbct} holds {len(cases)} CBCTs. Give one, or use `cbct2ct prepare` for a cohort.")
    if cases[0].problem:
        raise InputError(cases[0].problem)
    return cases[0]
