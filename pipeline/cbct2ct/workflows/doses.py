"""Dose-volume histograms, from files to figures."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cbct2ct.core.findings import CheckedList
from cbct2ct.core.process import job
from cbct2ct.dose.analysis.dvh import DVH, dvh_of
from cbct2ct.dose.inputs import check_overlap, read_dose, regions_for
from cbct2ct.io.atomic import require_free
from cbct2ct.io.manifest import write_csv

_CURVE_POINTS = 501


@job("dvh")
def dvh(
    dose: Path | str,
    structures: Path | str,
    *,
    transform: Path | str | None = None,
    curves_file: Path | str | None = None,
    overwrite: bool = False,
) -> CheckedList[tuple[str, DVH]]:
    """Give each structure's name and dose-volume histogram. Names need not be unique.

    Args:
        dose: an RTDOSE, or an image file in Gy.
        structures: an RTSTRUCT, a mask, or a folder of either.
        transform: for two frames, a REG, a rigid ITK transform from the dose's to the structures', or `same`.
        curves_file: a CSV file for the cumulative curves. `overwrite` replaces an earlier one.

    Example:
        >>> round(dict(cbct2ct.dvh("RD.dcm", "RS.dcm"))["PTV"].figure("d95_gy"))
        50
    """
    if curves_file:
        require_free(Path(curves_file), inputs=(Path(dose), Path(structures)), overwrite=overwrite)
    read = read_dose(Path(dose))
    regions, checks = regions_for(read, Path(structures), transform)
    found = []
    with ThreadPoolExecutor(1) as beside:  # The next structure is drawn while this one is sampled.
        upcoming = beside.submit(next, regions, None)
        while one := upcoming.result():
            upcoming = beside.submit(next, regions, None)
            found.append((one.name, dvh_of(read.image, one.mask, one.to_dose)))
    checks += check_overlap([curve for _, curve in found])
    if curves_file:
        doses_gy = np.linspace(0, max(curve.doses_gy[-1] for _, curve in found), _CURVE_POINTS)
        rows = [
            {"name": name, "dose_gy": f"{gy:.5g}", "volume_percent": f"{100 * share:.3f}"}
            | {"volume_cc": f"{share * curve.volume_cc * curve.in_grid_share:.4f}"}
            for name, curve in found
            for gy, share in zip(doses_gy, curve.share(doses_gy), strict=True)
            if curve.in_grid_share
        ]
        write_csv(Path(curves_file), rows)
    return CheckedList(found, checks)
