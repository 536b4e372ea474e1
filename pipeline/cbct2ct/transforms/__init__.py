"""The dictionary transforms that bundle configs chain. None changes its input.

The keys: `image` is the CBCT and `label` the CT; `field`, `body` and `valid` are masks; `case` is the
`cbct2ct.io.cases.Case`; `facts` and `notes` collect what the steps found.
"""

from cbct2ct.transforms.grid import CropAroundBodyd, ResampleSlicesd, SetAirOutsided, ToAttenuationd, Windowd
from cbct2ct.transforms.pair import RegisterCTd, ReplaceImplantsd
from cbct2ct.transforms.restore import ApplyCorrectiond
from cbct2ct.transforms.scan import AirOffsetd, BodyMaskd, FieldOfViewd, Keepd, LoadScand

__all__ = [
    "AirOffsetd",
    "ApplyCorrectiond",
    "BodyMaskd",
    "CropAroundBodyd",
    "FieldOfViewd",
    "Keepd",
    "LoadScand",
    "RegisterCTd",
    "ReplaceImplantsd",
    "ResampleSlicesd",
    "SetAirOutsided",
    "ToAttenuationd",
    "Windowd",
]
