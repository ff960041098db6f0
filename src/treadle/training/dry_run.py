"""Building and wrapping a model without training it, which shows that a cluster and a layout work."""

import logging
from pathlib import Path

from treadle.backends.deepspeed_config import DeepSpeedFile
from treadle.distributed import joining
from treadle.distributed.stopping import Outcome
from treadle.hardware import explaining_out_of_memory
from treadle.metrics import logs
from treadle.planning.auto import Workload
from treadle.planning.inputs import blueprint_of, with_absolute_model_paths
from treadle.recipe import Recipe
from treadle.training.build import check_machine, fit_here, place

log = logging.getLogger(__name__)


def dry_run_rank(recipe: Recipe) -> Outcome:
    with (
        joining.joined(recipe.train.device, recipe.parallel.needs_group) as (ranks, device),
        logs.console(speak=ranks.is_main, info_on_stdout=True),
    ):
        recipe = with_absolute_model_paths(recipe)
        check_machine(recipe, ranks, device)
        file = DeepSpeedFile.read(recipe.parallel.deepspeed_config)
        blueprint = blueprint_of(file.apply(recipe, ranks.world_size, resuming=False))
        plan = fit_here(blueprint, Workload.of_full_rows(blueprint.seq_len, recipe.train.global_batch), ranks, device)
        with explaining_out_of_memory(plan.advice_text):
            place(plan, None, ranks, device, file)
        log.info("The model is built and wrapped. Nothing was trained or written.")
    return Outcome(Path(recipe.output), 0, finished=False)
