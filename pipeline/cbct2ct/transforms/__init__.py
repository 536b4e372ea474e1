"""The dictionary transforms that bundle configs chain. `keys.py` lists what they pass on."""

from cbct2ct.transforms.dose import CarryContoursd, EstimateDosed, LoadTreatmentd
from cbct2ct.transforms.grid import CropAroundBodyd, ResampleSlicesd, SetAirOutsided, ToAttenuationd, Windowd
from cbct2ct.transforms.guide import (
    AddPlanningCTd,
    ExtendWithCTd,
    KeepDarkRimd,
    PlacePlanningCTd,
    StackCBCTAndCTd,
    StartPlanningCTd,
)
from cbct2ct.transforms.keys import CaseTransform, case_items
from cbct2ct.transforms.pair import MaskDifferencesd, RegisterCTd, ReplaceImplantsd, UseCTAsLabeld
from cbct2ct.transforms.restore import ApplyCorrectiond, CheckResultd, ChooseFramed, PlacePredictiond
from cbct2ct.transforms.scan import AirOffsetd, AliasItemsd, BodyMaskd, FieldOfViewd, LoadScand, SurroundBodyd
