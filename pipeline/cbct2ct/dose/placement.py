"""Where the plan's isocentre lay in the patient on the day."""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from cbct2ct.dose.geometry import applied, matrix_of, transform_of
from cbct2ct.errors import InputError
from cbct2ct.radiotherapy import Beam
from cbct2ct.verdicts import Check

# No patient is treated this far from the planned place.
LARGEST_ERROR_MM = 50.0
_SOURCES = {
    "given": "the isocentre that was given",
    "registration": "the treatment's registration",
    "cbct_isocentre": "the CBCT's isocentre, before any couch shift",
    "shared_frame": "the frame that both scans share",
}
_REMEDY = "Export the treatment's REG, or give `--isocentre X,Y,Z` in the CBCT's frame, or `--isocentre fit`."


def place_plan(
    beams: Sequence[Beam], rigid: sitk.Transform, source: str, known: np.ndarray | None
) -> tuple[sitk.Transform, Check]:
    """From the CBCT's points to the plan's. `known` is that as a matrix, or the isocentre; None for the bones' fit."""
    if known is None:
        message = "The plan is placed by our own fit of the bones, which hides the day's set-up error."
        return rigid, Check("isocentre", "warn", f"{message} Export the treatment's REG to include it.")
    isocentres_mm = np.array([beam.isocentre_mm for beam in beams])
    matrix = known if known.ndim == 2 else np.eye(4)
    if known.ndim == 1:
        if np.ptp(isocentres_mm, axis=0).max() > 1:
            raise InputError(
                "The plan has several isocentres, so one point cannot place it. Export the treatment's REG."
            )
        matrix[:3, 3] = isocentres_mm[0] - known
    on_bones_mm = applied(matrix_of(rigid) @ np.linalg.inv(matrix), isocentres_mm)
    error_mm = float(np.linalg.norm(on_bones_mm - isocentres_mm, axis=1).max())
    message = f"The plan is placed by {_SOURCES[source]}. By the bones, its isocentre is {error_mm:.1f} mm off."
    if error_mm > LARGEST_ERROR_MM:
        raise InputError(f"{message} That cannot be how the patient was treated. {_REMEDY}")
    return transform_of(matrix), Check("isocentre", "pass", message, round(error_mm, 2))
