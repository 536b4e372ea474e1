"""The dictionary transforms that bundle configs chain. None changes its input.

The keys: `image` is the CBCT and `label` the CT; `field`, `body` and `valid` are masks; `case` is the
`cbct2ct.io.cases.Case`; `facts`, `checks` and `notes` collect what the steps found.
"""

from cbct2ct.transforms.check import CheckResultd
from cbct2ct.transforms.dose import CarryContoursd, EstimateDosed, LoadTreatmentd
from cbct2ct.transforms.grid import CropAroundBodyd, ResampleSlicesd, SetAirOutsided, ToAttenuationd, Windowd
from cbct2ct.transforms.guide import (
    ChooseFramed,
    ExtendWithCTd,
    GuideAsLabeld,
    PlacePlanningCTd,
    StackGuided,
    StartPlanningCTd,
    SurroundBodyd,
)
from cbct2ct.transforms.pair import CTAloned, MaskDifferencesd, RegisterCTd, ReplaceImplantsd
from cbct2ct.transforms.restore import ApplyCorrectiond, PlacePredictiond
from cbct2ct.transforms.scan import AirOffsetd, BodyMaskd, FieldOfViewd, Keepd, LoadScand

__all__ = [
    "AirOffsetd",
    "ApplyCorrectiond",
    "BodyMaskd",
    "CTAloned",
    "CarryContoursd",
    "CheckResultd",
    "ChooseFramed",
    "CropAroundBodyd",
    "EstimateDosed",
    "ExtendWithCTd",
    "FieldOfViewd",
    "GuideAsLabeld",
    "Keepd",
    "LoadScand",
    "LoadTreatmentd",
    "MaskDifferencesd",
    "PlacePlanningCTd",
    "PlacePredictiond",
    "RegisterCTd",
    "ReplaceImplantsd",
    "ResampleSlicesd",
    "SetAirOutsided",
    "StackGuided",
    "StartPlanningCTd",
    "SurroundBodyd",
    "ToAttenuationd",
    "Windowd",
]
