"""What a registration needs of a planning CT. It depends on no CBCT, so it can be made early and used again."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from cbct2ct.images import as_float
from cbct2ct.masks.axial import block_shape
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.volumes import Volume

RIGID_MM, DEFORMABLE_MM = 3.0, 2.0


@dataclass(frozen=True)
class MovingCT:
    for_rigid: Volume
    for_deformable: sitk.Image

    @classmethod
    def of(cls, ct: "sitk.Image | MovingCT", field: sitk.Image | None = None) -> "MovingCT":
        """`field` is the CT's field of view, if that is already known."""
        if isinstance(ct, MovingCT):
            return ct
        volume = Volume.of(ct, field_of_view(ct) if field is None else field, step_mm=RIGID_MM)
        _ = volume.structure
        return cls(volume, shrunk(ct))


def shrunk(image: sitk.Image) -> sitk.Image:
    """By whole factors, to about the finest voxels of the deformable step."""
    block = np.minimum(block_shape(np.array(image.GetSpacing()), DEFORMABLE_MM), image.GetSize())
    return sitk.BinShrink(as_float(image), block.tolist())
