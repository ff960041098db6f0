"""treadle trains any Hugging Face causal language model, with one recipe format and one training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle import library_noise

if TYPE_CHECKING:
    from treadle.distributed.stopping import Outcome as Outcome
    from treadle.errors import InputError as InputError
    from treadle.errors import TreadleError as TreadleError
    from treadle.evaluation.command import evaluate as evaluate
    from treadle.evaluation.comparison.differences import Comparison as Comparison
    from treadle.evaluation.harness import evaluate_tasks as evaluate_tasks
    from treadle.evaluation.held_out import Score as Score
    from treadle.evaluation.predictions.command import predict as predict
    from treadle.evaluation.selection.command import Selection as Selection
    from treadle.evaluation.selection.command import select as select
    from treadle.export.command import export_model as export_model
    from treadle.inference.chat import Chat as Chat
    from treadle.inference.chat import generate as generate
    from treadle.inference.engine import Engine as Engine
    from treadle.inference.engine.requests import TokenRequest as TokenRequest
    from treadle.inference.generation import load as load
    from treadle.inference.serving import serve as serve
    from treadle.planning.commands.inspection import inspect as inspect
    from treadle.planning.commands.inspection import tokenize as tokenize
    from treadle.planning.commands.plan import plan as plan
    from treadle.recipe import Recipe as Recipe
    from treadle.report import write_report as write_report
    from treadle.report.comparison import compare as compare
    from treadle.training.launch import train as train
    from treadle.training.sweep import sweep as sweep

_PUBLIC_NAMES = {  # by the module that defines them
    "errors": ("InputError", "TreadleError"),
    "recipe": ("Recipe",),
    "report": ("write_report",),
    "training.launch": ("train",),
    "training.sweep": ("sweep",),
    "distributed.stopping": ("Outcome",),
    "planning.commands.plan": ("plan",),
    "planning.commands.inspection": ("inspect", "tokenize"),
    "evaluation.command": ("evaluate",),
    "evaluation.comparison.differences": ("Comparison",),
    "evaluation.selection.command": ("select", "Selection"),
    "report.comparison": ("compare",),
    "evaluation.harness": ("evaluate_tasks",),
    "evaluation.held_out": ("Score",),
    "inference.chat": ("generate", "Chat"),
    "inference.engine": ("Engine",),
    "inference.engine.requests": ("TokenRequest",),
    "inference.generation": ("load",),
    "evaluation.predictions.command": ("predict",),
    "inference.serving": ("serve",),
    "export.command": ("export_model",),
}
_MODULE_OF = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    """Import each public name when it is first used, so that `treadle --help` does not wait for torch."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_MODULE_OF[name]}"), name)


library_noise.silence()
