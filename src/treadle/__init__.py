"""One recipe and one loop to train any Hugging Face causal language model."""

from typing import TYPE_CHECKING

from treadle import library_noise, public

if TYPE_CHECKING:
    from treadle.distributed.stopping import Outcome as Outcome
    from treadle.errors import InputError as InputError
    from treadle.errors import TreadleError as TreadleError
    from treadle.evaluation.command import evaluate as evaluate
    from treadle.evaluation.harness import evaluate_tasks as evaluate_tasks
    from treadle.evaluation.held_out import Score as Score
    from treadle.export.command import export_model as export_model
    from treadle.inference.chat import Chat as Chat
    from treadle.inference.chat import generate as generate
    from treadle.inference.generation import load as load
    from treadle.inference.prediction import predict as predict
    from treadle.planning.inspection import inspect as inspect
    from treadle.planning.inspection import tokenize as tokenize
    from treadle.planning.summary import plan as plan
    from treadle.recipe import Recipe as Recipe
    from treadle.report import write_report as write_report
    from treadle.training.grid import sweep as sweep
    from treadle.training.launch import train as train

__all__ = sorted(public.NAMES)
__getattr__ = public.lazy_names(__name__)
library_noise.silence()
