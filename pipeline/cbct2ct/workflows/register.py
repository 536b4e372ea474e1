"""Aligns one planning CT to one CBCT, from files to files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_file, require_free
from cbct2ct.io.cases import Case, find_cases
from cbct2ct.io.images import Scan, read_image, size_error, write_image
from cbct2ct.io.rounding import as_whole_numbers
from cbct2ct.io.transforms import write_transform
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.alignment import Alignment, align
from cbct2ct.registration.moving import MovingCT
from cbct2ct.registration.resampling import resample_values

TRANSFORM_FILE = "transform.h5"
IMAGE_FILE = "ct_on_cbct.nii.gz"


def register(
    cbct: Path | str,
    ct: Path | str,
    out: Path | str,
    *,
    rigid: bool = False,
    series: Sequence[str] = (),
    device: str | None = None,
    overwrite: bool = False,
) -> Alignment:
    """Write the transform from CBCT points to CT points, and the CT on the CBCT's grid, into `out`.

    A fit whose `verdict` is `fail` is written too, so that it can be looked at. `device` defaults to a GPU if any.
    """
    cbct, ct, out = Path(cbct), Path(ct), Path(out)
    _check_outputs(out, inputs=(cbct, ct), overwrite=overwrite)
    case = _only_case(cbct, ct, series)
    assert case.ct is not None
    with ThreadPoolExecutor(1) as beside:
        loading = beside.submit(_load_ct, case.ct)
        cbct_image = read_image(case.cbct)
        if not rigid:
            import_module("cbct2ct.registration.deformable")  # Torch loads while the CT does.
        ct_image, ct_field, moving = loading.result()
    start = None if case.cbct_to_ct is None else np.array(case.cbct_to_ct)
    alignment = align(cbct_image, moving, deformable=not rigid, start=start, device=device)
    ct_on_cbct = resample_values(ct_image, cbct_image, alignment.cbct_to_ct, ct_field)
    with atomic_file(out / TRANSFORM_FILE) as partial:
        write_transform(alignment.cbct_to_ct, partial)
        write_image(as_whole_numbers(ct_on_cbct), out / IMAGE_FILE)
    return alignment


def _load_ct(scan: Scan) -> tuple[sitk.Image, sitk.Image, MovingCT]:
    image = read_image(scan)
    field = field_of_view(image)
    return image, field, MovingCT.of(image, field)


def _check_outputs(out: Path, *, inputs: tuple[Path, ...], overwrite: bool) -> None:
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder for the results.")
    for name in (TRANSFORM_FILE, IMAGE_FILE):
        require_free(out / name, inputs=inputs, overwrite=overwrite)


def _only_case(cbct: Path, ct: Path, series: Sequence[str]) -> Case:
    cases = find_cases(cbct, need_ct=True, ct=ct, series=series)
    if len(cases) != 1:
        raise InputError(f"{cbct} holds {len(cases)} CBCTs. Give one, or use `cbct2ct prepare` for a cohort.")
    if cases[0].problem:
        raise InputError(cases[0].problem)
    if error := size_error(cases[0].cbct) or (cases[0].ct and size_error(cases[0].ct)):
        raise error
    return cases[0]
