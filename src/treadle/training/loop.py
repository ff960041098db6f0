"""The training loop, which every method and every backend uses."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treadle.distributed.mesh import DATA
from treadle.errors import DivergedError
from treadle.files import seed_for
from treadle.methods import Running
from treadle.optim import learning_rate
from treadle.types import Backend, Batch, Objective, Step, Update


def train_steps(running: Running, last_step: int) -> Iterator[Step]:
    """Train up to `last_step`, advancing the run's `progress` and yielding after each step.

    At each yield the state is consistent, so a checkpoint can be saved.
    """
    run, objective = running.run, running.objective
    backend, ranks, progress = run.learner.backend, run.ranks, run.progress
    running.prefetch(progress.step + 1)
    started_run = time.perf_counter() - progress.seconds
    for step in range(progress.step + 1, last_step + 1):
        started, lr = time.perf_counter(), learning_rate(run.recipe.optim, run.job.steps, step)
        batches, sampled_tokens, source_metrics = running.batches(step)
        # Seeded by step, so a resumed run draws the same dropout with no generator to restore.
        torch.manual_seed(seed_for(run.recipe.seed, step, ranks.rank))
        counts = sum(map(objective.denominator, batches)), sum(batch.tokens for batch in batches)
        denominator, tokens = ranks.sum(counts, DATA)
        if learns := bool(denominator):
            denominator = sampled_tokens or denominator
            objective.prepare(backend.model, batches, backend.device, ranks)
            sums, update = _updates(running, batches, denominator, lr)
        else:
            running.before_update(step)
        running.prefetch(step + 1)

        metrics = {"loss": 0.0, "lr": lr, "grad_norm": 0.0} if sampled_tokens or source_metrics else {}
        if learns:
            *values, grad_norm = torch.stack([*sums.values(), update.grad_norm]).tolist()  # the step's one sync
            metrics = {name: total / denominator for name, total in zip(sums, ranks.sum(values, DATA), strict=True)}
            metrics |= {"lr": lr} | ({} if update.overflowed else {"grad_norm": grad_norm})
            _require_finite(metrics, step)
            progress.overflow_steps += update.overflowed
        else:
            progress.empty_steps += 1
        now, tokens = time.perf_counter(), sampled_tokens or tokens
        progress.step, progress.tokens, progress.seconds = step, progress.tokens + int(tokens), now - started_run
        yield Step(int(tokens), now - started, {**source_metrics, **metrics})


def _updates(running: Running, batches: Sequence[Batch], denominator: float, lr: float) -> tuple[dict, Update]:
    """Make a step's updates, of which most methods have one, and return the means of their metrics and norms."""
    learner, done, results = running.run.learner, running.run.progress.step, list[tuple[dict, Update]]()
    for _ in range(running.run.job.traits.updates):
        if results:
            learner.after_update(done)
        sums = _accumulate(batches, denominator, running.objective, learner.backend)
        if not results:
            running.before_update(done + 1)
        results.append((sums, learner.backend.step(lr)))
    if len(results) == 1:
        return results[0]
    means = {name: torch.stack([each[name] for each, _ in results]).mean() for name in sums}
    norm = torch.stack([update.grad_norm for _, update in results]).mean()
    return means, Update(norm, any(update.overflowed for _, update in results))


def _accumulate(batches: Sequence[Batch], denominator: float, objective: Objective, backend: Backend) -> dict:
    """Accumulate the gradient of a step's micro-batches, and return the sums of their metrics.

    Each loss is divided by the whole step's count, so the gradient does not depend on how the rows were grouped.
    """
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=backend.device))
    for number, batch in enumerate(batches, 1):
        with backend.accumulating(last=number == len(batches)):
            loss = objective(backend.model, batch.to(backend.device))
            backend.backward(loss.total / denominator)
        for name, value in loss.metrics.items():
            sums[name] += value.detach()
    return sums


def _require_finite(metrics: dict[str, float], step: int) -> None:
    if name := next((name for name, value in metrics.items() if not math.isfinite(value)), None):
        raise DivergedError(
            f"Stopped at step {step}: {name} is {metrics[name]}. This step was not saved. To go on from an earlier "
            "checkpoint, try a wider train.precision, or a lower optim.lr with train.accept_changes=optim.lr."
        )
