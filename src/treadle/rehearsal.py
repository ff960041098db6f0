"""Building and wrapping a model without training it, which shows that a cluster and a layout work."""

import logging
from pathlib import Path

from treadle import cluster
from treadle.backends.deepspeed_config import DeepSpeedFile
from treadle.fitting import Workload
from treadle.hardware import explaining_out_of_memory
from treadle.inputs import blueprint_of, with_absolute_model_paths
from treadle.metrics import logs
from treadle.placing import check_machine, fit_here, place
from treadle.recipe import Recipe
from treadle.stopping import Outcome

log = logging.getLogger(__name__)


def rehearse_rank(recipe: Recipe) -> Outcome:
    with (
        cluster.joined(recipe.train.device, recipe.parallel.needs_group) as (ranks, device),
        logs.console(speak=ranks.leads, info_on_stdout=True),
    ):
        recipe = with_absolute_model_paths(recipe)
        check_machine(recipe, ranks, device)
        file = DeepSpeedFile.read(recipe.parallel.deepspeed_config)
        blueprint = blueprint_of(file.apply(recipe, ranks.size, resuming=False))
        fitted = fit_here(blueprint, Workload.of_full_rows(blueprint.seq_len, recipe.train.global_batch), ranks, device)
        with explaining_out_of_memory(fitted.advice_text):
            place(fitted, None, ranks, device, file)
        log.info("The model is built and wrapped. Nothing was trained or written.")
    return Outcome(Path(recipe.output), 0, finished=False)
