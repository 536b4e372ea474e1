"""The engines, loss, data and handlers that bundle configs name."""

from cbct2ct.training.cohort import Cohort
from cbct2ct.training.converter import Converter, case_items
from cbct2ct.training.distributed import choose_device, end_process_group, start_process, wrap_network
from cbct2ct.training.keeper import RunKeeper
from cbct2ct.training.losses import SynthesisLoss
from cbct2ct.training.progress import ProgressLog, TensorBoardLog
from cbct2ct.training.running_bundle import bundle_root, explain_errors
from cbct2ct.training.samples import SliceDataset, step_loader
from cbct2ct.training.schedule import Schedule
from cbct2ct.training.trainer import StagedTrainer
from cbct2ct.training.validator import VolumeValidator

__all__ = [
    "Cohort",
    "Converter",
    "ProgressLog",
    "RunKeeper",
    "Schedule",
    "SliceDataset",
    "StagedTrainer",
    "SynthesisLoss",
    "TensorBoardLog",
    "VolumeValidator",
    "bundle_root",
    "case_items",
    "choose_device",
    "end_process_group",
    "explain_errors",
    "start_process",
    "step_loader",
    "wrap_network",
]
