"""Dose-volume histograms, from files to figures."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cbct2ct.dose.dvh import DVH, dvh_of
from cbct2ct.io.atomic import require_free
from cbct2ct.io.rt_files import read_dose
from cbct2ct.io.tables import write_csv
from cbct2ct.workflows.dose_inputs import regions_for, require_overlap

_CURVE_POINTS = 501


def dvh(
    dose: Path | str,
    structures: Path | str,
    *,
    transform: Path | str | None = None,
    curves_file: Path | str | None = None,
    overwrite: bool = False,
) -> list[tuple[str, DVH]]:
    """Each structure's name and DVH. Names need not be unique."""
    if curves_file:
        require_free(Path(curves_file), inputs=(Path(dose), Path(structures)), overwrite=overwrite)
    read = read_dose(Path(dose))
    regions = regions_for(read, Path(structures), transform)
    found = []
    with ThreadPoolExecutor(1) as beside:  # The next structure is drawn while this one is sampled.
        upcoming = beside.submit(next, regions, None)
        while one := upcoming.result():
            upcoming = beside.submit(next, regions, None)
            found.append((one.name, dvh_of(read.image, one.mask, one.to_dose)))
    require_overlap([curve for _, curve in found])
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
    return found
