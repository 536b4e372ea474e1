import numpy as np
import pytest
import torch

from cbct2ct.core.units import NO_DATA
from cbct2ct.planning_ct.shading import shading_gain


@pytest.mark.parametrize("has_ct", [False, True])
@pytest.mark.parametrize("dimmed", [0.25, 0.5])
def test_an_end_slice_that_resampling_dimmed_gets_its_values_back(dimmed, has_ct):
    y, x = np.ogrid[-150:150:2, -150:150:2]
    body = torch.from_numpy(np.hypot(y, x) < 120).expand(12, -1, -1)
    cbct = 0.8 * body
    cbct[0] *= dimmed
    ct = body.float() if has_ct else torch.full(body.shape, NO_DATA)
    even = cbct / shading_gain(cbct, ct, (3.0, 2.0, 2.0))
    assert even[:, 75, 75].tolist() == pytest.approx([1.0] * 12, abs=0.04)
