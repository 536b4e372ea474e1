"""The engines, loss, data and handlers that bundle configs name."""

from cbct2ct.devices import choose_device
from cbct2ct.training.cohort import Cohort
from cbct2ct.training.converter import Converter
from cbct2ct.training.days import DayDataset, DayValidator
from cbct2ct.training.distributed import end_process_group, start_process, wrap_network
from cbct2ct.training.items import conversion_items, ct_items, pair_items
from cbct2ct.training.keeper import RunKeeper
from cbct2ct.training.losses import SynthesisLoss
from cbct2ct.training.muon import Muon
from cbct2ct.training.progress import ProgressLog, TensorBoardLog
from cbct2ct.training.running_bundle import bundle_root, explain_errors
from cbct2ct.training.samples import SliceDataset, step_loader
from cbct2ct.training.schedule import Schedule
from cbct2ct.training.trainer import StagedTrainer
from cbct2ct.training.validator import VolumeValidator

__all__ = [
    "Cohort",
    "Converter",
    "DayDataset",
    "DayValidator",
    "Muon",
    "ProgressLog",
    "RunKeeper",
    "Schedule",
    "SliceDataset",
    "StagedTrainer",
    "SynthesisLoss",
    "TensorBoardLog",
    "VolumeValidator",
    "bundle_root",
    "choose_device",
    "conversion_items",
    "ct_items",
    "end_process_group",
    "explain_errors",
    "pair_items",
    "start_process",
    "step_loader",
    "wrap_network",
]
