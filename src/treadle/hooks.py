"""What happens between steps: logging, evaluation and saving."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from treadle.checkpoint import CheckpointWriter
from treadle.errors import DivergedError
from treadle.evaluation import Score
from treadle.metrics.display import Display
from treadle.metrics.gauges import Gauges
from treadle.metrics.records import Sink
from treadle.ranks import Ranks
from treadle.recipe.schema import Checkpoint
from treadle.types import Backend, Progress, Step


@dataclass
class LogSteps:
    sinks: Sequence[Sink]
    display: Display | None
    every: int
    last_step: int
    gauges: Gauges
    _tokens: int = 0
    _seconds: float = 0.0

    def __call__(self, progress: Progress, step: Step) -> None:
        self._tokens += step.tokens
        self._seconds += step.seconds
        if not step.metrics:
            return
        if self.display:
            self.display.advance(progress.step, step.metrics["loss"], step.tokens, step.seconds)
        if progress.step % self.every == 0 or progress.step == self.last_step:
            line = {"step": progress.step, "split": "train", "grad_norm": None, **step.metrics}
            line |= {
                "tokens": progress.tokens,
                "tokens_per_s": self._tokens / self._seconds,
                "seconds": progress.seconds,
                **self.gauges.read(self._tokens / self._seconds),
            }
            line |= {name: count for name in ("empty_steps", "overflow_steps") if (count := getattr(progress, name))}
            for sink in self.sinks:
                sink.write(line)
            self._tokens, self._seconds = 0, 0.0


@dataclass
class Validate:
    scorers: Mapping[str, Callable[[], Score]]  # by split, for those that have data
    sinks: Sequence[Sink]
    save_best: Callable[[int], None]
    every: int | None
    last_step: int

    def __call__(self, progress: Progress, step: Step) -> None:
        due = progress.step == self.last_step or (self.every and progress.step % self.every == 0)
        score = self.record("valid", progress.step) if due else None
        if score and (progress.best_loss is None or score.loss < progress.best_loss):
            progress.best_loss = score.loss
            self.save_best(progress.step)

    def record(self, split: str, step: int) -> Score | None:
        if split not in self.scorers:
            return None
        score = self.scorers[split]()
        if not math.isfinite(score.loss):
            raise DivergedError(f"Stopped at step {step}: the {split} loss is {score.loss}. Checkpoints are untouched.")
        for sink in self.sinks:
            sink.write({"step": step, "split": split, **asdict(score)})
        return score


@dataclass
class SaveCheckpoints:
    writer: CheckpointWriter
    backend: Backend
    ranks: Ranks
    settings: Checkpoint
    run_state: dict[str, Any]  # what does not change from step to step
    _saved_step: int | None = None
    _saved_at: float = field(default_factory=time.monotonic)

    def __call__(self, progress: Progress, step: Step) -> None:
        self.writer.settle(wait=False)
        every, minutes = self.settings.every, self.settings.every_minutes
        overdue = minutes and self.ranks.any(time.monotonic() - self._saved_at > 60 * minutes)
        if overdue or (every and progress.step % every == 0):
            self.save(progress, wait=False)

    def save(self, progress: Progress, wait: bool) -> None:
        if progress.step != self._saved_step:
            state = self.run_state | {"progress": asdict(progress), "counters": self.backend.counters()}
            self.writer.save(progress.step, self.backend.shards(), state, wait)
            self._saved_step, self._saved_at = progress.step, time.monotonic()
        if wait:
            self.writer.settle(wait)
