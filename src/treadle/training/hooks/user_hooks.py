"""The `run` object that a user's hooks (callbacks) get, through which they read and control the run."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from treadle.methods.context.run_context import RunContext
from treadle.metrics.records import Line
from treadle.user_code import UserFunction, copy_as_json

OWN_FIELDS = {"step", "split", "loss", "grad_norm", "lr", "empty_steps", "overflow_steps", "sources"}
"""The names in a line of metrics that belong to treadle, and that a hook may never log."""


class Run:
    """The argument of a hook. Hooks run on every rank, after a step's validation and before its checkpoint."""

    def __init__(self, run: RunContext, flops_per_token: float, state: dict) -> None:
        self.tokenizer, self.flops_per_token, self.is_main = run.job.tokenizer, flops_per_token, run.ranks.is_main
        self.state = state
        """The hooks' own memory. Checkpoints keep the main rank's, so it must hold only what JSON can."""
        self.step = 0
        self.metrics: Line = {}
        """This step's train line. Its `loss` is None if the step had no targets."""
        self.valid: Line | None = None
        """This step's valid line, if it was validated."""
        self._run = run
        self._logged: Line = {}
        self._lent: ExitStack | None = None

    @property
    def model(self) -> Any:
        """The transformers model, ready for a forward pass or `generate`, with no gradient and no dropout.

        Where weights are sharded, every rank must make the same calls.
        """
        if graphs := self._run.learner.wrapped.graphs:
            graphs.turn_off()  # They would not see a change that the hook makes to the model.
        self._run.learner.wrapped.revision += 1
        if not self._lent:
            self._lent = ExitStack()
            self._lent.enter_context(self._run.learner.served.transformers_model())
        return self._run.learner.wrapped.model

    def log(self, values: dict[str, Any]) -> None:
        """Add numbers to this step's train line, which is then written even if `log.every` would skip it."""
        for name, value in values.items():
            if not isinstance(name, str) or name in OWN_FIELDS or (name in self.metrics and name not in self._logged):
                raise ValueError(f"run.log can't take the name {name!r}, which must be text that treadle does not use")
            self._logged[name] = self.metrics[name] = number if math.isfinite(number := float(value)) else None

    def stop(self) -> None:
        """Pause all ranks after this step, with a checkpoint."""
        self._run.stopper.stop()

    def _call(self, hooks: Sequence[UserFunction], line: Line, valid: Line | None) -> tuple[Line, dict[str, Any]]:
        """Call each hook, and return what the hooks logged and a copy of their state."""
        self.step, self.metrics, self.valid, self._logged = line["step"], dict(line), valid and dict(valid), {}
        try:
            for hook in hooks:
                hook(self)
                try:
                    state = copy_as_json(self.state)
                except (TypeError, ValueError) as error:
                    raise hook.error(f"put into run.state what a checkpoint can't hold: {error}.") from None
        finally:
            if self._lent:
                self._lent.close()
                self._lent = None
        return self._logged, state
