"""One recipe and one loop to train any Hugging Face causal language model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.errors import InputError, TreadleError
    from treadle.exporting import export_model
    from treadle.inference import Chat, evaluate, generate
    from treadle.inspection import inspect, tokenize
    from treadle.launch import train
    from treadle.planning import plan
    from treadle.recipe import Recipe
    from treadle.report import write_report
    from treadle.stopping import Outcome

__all__ = [
    "Chat",
    "InputError",
    "Outcome",
    "Recipe",
    "TreadleError",
    "evaluate",
    "export_model",
    "generate",
    "inspect",
    "plan",
    "tokenize",
    "train",
    "write_report",
]

_HOMES = {
    "InputError": "errors",
    "TreadleError": "errors",
    "Recipe": "recipe",
    "Outcome": "stopping",
    "train": "launch",
    "evaluate": "inference",
    "generate": "inference",
    "Chat": "inference",
    "plan": "planning",
    "write_report": "report",
    "export_model": "exporting",
    "inspect": "inspection",
    "tokenize": "inspection",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `treadle --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_HOMES[name]}"), name)
