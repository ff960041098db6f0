"""`treadle.train`, in this process or in several."""

import gc
from functools import partial

from treadle.distributed.stopping import Outcome, Stopper
from treadle.distributed.supervisor import launched_ranks, on_ranks
from treadle.errors import RetryError
from treadle.recipe import Recipe


def train(recipe: Recipe, *, restart: bool = False, nproc: int | None = None) -> Outcome:
    """Train until the run ends or pauses, from its newest checkpoint if it has one.

    `restart` moves an old run aside. `nproc` starts that many local ranks; a script that passes it needs the usual
    `if __name__ == "__main__"` guard.
    """
    stopper = Stopper(recipe.train)  # here, so that its clock runs on through a retry
    while True:
        try:
            return on_ranks(partial(_run_rank, recipe, restart, stopper), nproc)
        except RetryError:
            if launched_ranks() > 1:  # only their launcher can start the other ranks again
                raise
        restart = False
        while gc.collect():  # the failed attempt's tensors; one pass leaves those that a finalizer held
            pass


def dry_run(recipe: Recipe, *, nproc: int | None = None) -> Outcome:
    """Build and wrap the model on its ranks, and train nothing."""
    return on_ranks(partial(_dry_run_rank, recipe), nproc)


# These import late, so that a process which only supervises never waits for torch.
def _run_rank(recipe: Recipe, restart: bool, stopper: Stopper) -> Outcome:
    from treadle.training.run import run_rank

    return run_rank(recipe, restart, stopper)


def _dry_run_rank(recipe: Recipe) -> Outcome:
    from treadle.training.dry_run import dry_run_rank

    return dry_run_rank(recipe)
