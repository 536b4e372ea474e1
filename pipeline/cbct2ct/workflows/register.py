"""Aligns one planning CT to one CBCT, from files to files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.cases.case import Case
from cbct2ct.cases.find import find_cases
from cbct2ct.core.grids import as_whole_numbers
from cbct2ct.core.process import job
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_file, require_free
from cbct2ct.io.images import Scan, read_image, size_error, write_image
from cbct2ct.io.itk_formats import write_transform
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.alignment import Alignment, align
from cbct2ct.registration.resampling import resample_values
from cbct2ct.registration.volumes import MovingCT

TRANSFORM_FILE = "transform.h5"
IMAGE_FILE = "ct_on_cbct.nii.gz"


@job("register")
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
    """Align a planning CT to a CBCT. A fit whose `verdict` is `fail` is written too, so that it can be looked at.

    Args:
        cbct, ct: each an image file or a DICOM folder. `series` chooses among DICOM series.
        out: the folder for the transform from CBCT points to CT points, and for the CT on the CBCT's grid.
        rigid: only turn and shift the CT.
        device: by default a GPU, if there is one.
        overwrite: replace earlier results.

    Example:
        >>> cbct2ct.register("cbct/", "planning_ct/", "aligned", rigid=True).facts["kind"]
        'rigid'
    """
    cbct, ct, out = Path(cbct), Path(ct), Path(out)
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder for the results.")
    for name in (TRANSFORM_FILE, IMAGE_FILE):
        require_free(out / name, inputs=(cbct, ct), overwrite=overwrite)
    return register_case(_only_case(cbct, ct, series), out, rigid=rigid, device=device)


def register_case(case: Case, out: Path, *, rigid: bool = False, device: str | None = None) -> Alignment:
    """Align a case's CT to its CBCT, and write both results into `out`, over any earlier ones."""
    assert case.ct is not None
    with ThreadPoolExecutor(1) as beside:
        loading = beside.submit(_load_ct, case.ct)
        cbct_image = read_image(case.cbct)
        if not rigid:
            import_module("cbct2ct.registration.deformable")  # Torch loads while the CT does.
        ct_image, ct_fov_mask, moving = loading.result()
    start = None if case.cbct_to_ct is None else np.array(case.cbct_to_ct)
    alignment = align(cbct_image, moving, deformable=not rigid, start=start, device=device)
    ct_on_cbct = resample_values(ct_image, cbct_image, alignment.cbct_to_ct, ct_fov_mask)
    with atomic_file(out / TRANSFORM_FILE) as partial:
        write_transform(alignment.cbct_to_ct, partial)
        write_image(as_whole_numbers(ct_on_cbct), out / IMAGE_FILE)
    return replace(alignment, checks=[*case.checks, *alignment.checks])


def _load_ct(scan: Scan) -> tuple[sitk.Image, sitk.Image, MovingCT]:
    image = read_image(scan)
    fov_mask = field_of_view(image)
    return image, fov_mask, MovingCT.of(image, fov_mask)


def _only_case(cbct: Path, ct: Path, series: Sequence[str]) -> Case:
    cases = find_cases(cbct, need_ct=True, ct=ct, series=series)
    if len(cases) != 1:
        raise InputError(f"{cbct} holds {len(cases)} CBCTs. Give one, or use `cbct2ct prepare` for a cohort.")
    if cases[0].refusal:
        raise InputError(cases[0].refusal)
    if error := size_error(cases[0].cbct) or (cases[0].ct and size_error(cases[0].ct)):
        raise error
    return cases[0]
