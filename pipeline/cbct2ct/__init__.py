"""Synthetic CT from radiotherapy cone-beam CT. A job is imported when first used, so light ones load no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cbct2ct.errors import Cbct2ctError, InputError, LimitError

if TYPE_CHECKING:
    from cbct2ct.workflows.commission import commission
    from cbct2ct.workflows.compare_dose import compare_dose
    from cbct2ct.workflows.convert import convert, convert_image
    from cbct2ct.workflows.course import course
    from cbct2ct.workflows.doses import dvh
    from cbct2ct.workflows.evaluate import evaluate
    from cbct2ct.workflows.export import export
    from cbct2ct.workflows.gamma import gamma
    from cbct2ct.workflows.inspect import inspect
    from cbct2ct.workflows.mask import mask
    from cbct2ct.workflows.prepare import prepare
    from cbct2ct.workflows.register import register
    from cbct2ct.workflows.serve import serve
    from cbct2ct.workflows.simulate import simulate
    from cbct2ct.workflows.train import train

__version__ = "0.3.0"
__all__ = ["Cbct2ctError", "InputError", "LimitError", "compare_dose", "convert", "convert_image", "dvh", "evaluate"]
__all__ += ["course", "export", "gamma", "inspect", "mask", "prepare", "register", "serve", "simulate", "train"]
__all__ += ["commission"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cbct2ct' has no attribute {name!r}")
    module = {"convert_image": "convert", "dvh": "doses"}.get(name, name)
    return getattr(import_module(f"cbct2ct.workflows.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
