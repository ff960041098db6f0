"""Showing progress: a live bar on a terminal or in a notebook, and plain log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from treadle.metrics.logs import NonRaisingStream
from treadle.metrics.records import Line, format_with_stderr, task_metrics

log = logging.getLogger(__name__)

REFRESH_SECONDS = 0.5
PLAIN_LINE_SECONDS = 15


class _TerminalBar:
    def __init__(self, first_step: int, last_step: int, stream: Any) -> None:
        columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        stream = NonRaisingStream(stream)
        self._bar = Progress(*columns, console=Console(file=stream), refresh_per_second=1 / REFRESH_SECONDS)
        self._task = self._bar.add_task("starting", total=last_step, completed=first_step)
        self._bar.start()

    def show(self, step: int, text: str) -> None:
        self._bar.update(self._task, completed=step, description=text)

    def close(self) -> None:
        self._bar.stop()


class _NotebookBar:
    """A progress bar for Jupyter, drawn as one output that is updated in place.

    It needs no widget extension, and it stays in the saved notebook.
    """

    def __init__(self, first_step: int, last_step: int) -> None:
        self._last_step, self._latest, self._shown_at = last_step, (first_step, "starting"), 0.0
        self._handle = sys.modules["IPython.display"].display(self._content(), raw=True, display_id=True)

    def show(self, step: int, text: str) -> None:
        self._latest = step, text
        if time.monotonic() - self._shown_at > REFRESH_SECONDS:
            self.close()

    def close(self) -> None:
        self._handle.update(self._content(), raw=True)
        self._shown_at = time.monotonic()

    def _content(self) -> dict[str, Any]:
        step, text = self._latest
        text = f"{step}/{self._last_step}  {text}"
        return {"text/plain": text, "text/html": f'<progress value="{step}" max="{self._last_step}"></progress> {text}'}


def _new_bar(first_step: int, last_step: int, stream: Any) -> _NotebookBar | _TerminalBar | None:
    """Start a progress bar in the notebook, or else on `stream` if that is a terminal."""
    if "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _NotebookBar(first_step, last_step)
    return _TerminalBar(first_step, last_step, stream) if stream.isatty() else None


class Display:
    """Shows the progress of training: a bar with the loss, speed and time left, and lines of metrics."""

    def __init__(self, first_step: int, last_step: int, leading: Sequence[str]) -> None:
        """Start the progress bar, if one can be shown. `leading` names the metrics to show before the loss."""
        self._last_step, self._leading = last_step, leading
        self._step_seconds = 0.0
        self._timed_steps = 0
        self._bar = _new_bar(first_step, last_step, sys.stdout)

    def advance(self, step: int, metrics: Line, tokens: int, seconds: float) -> None:
        """Update the progress bar after a step that trained on `tokens` tokens and took `seconds`."""
        # This running mean drops the first step, whose time includes compiling.
        self._timed_steps += 1
        self._step_seconds += (seconds - self._step_seconds) / min(max(1, self._timed_steps - 1), 50)
        if self._bar:
            text = (
                f"{self._figures(metrics)}  {tokens / self._step_seconds:,.0f} tokens/s  {self._time_left(step)} left"
            )
            self._bar.show(step, text)

    def write(self, line: Line) -> None:
        """Log a line of metrics.jsonl in a readable form."""
        width = len(str(self._last_step))
        head = f"step {line['step']:>{width}}/{self._last_step}  {line['split']:<5}  {self._figures(line)}"
        if line["split"] == "train":
            head += f"  {line['truncated_share']:.0%} cut short" if line.get("truncated_share") else ""
            tail = f"lr {line['lr']:.2e}  {line['tokens_per_s']:,.0f} tokens/s  {self._time_left(line['step'])} left"
            log.log(logging.DEBUG if self._bar else logging.INFO, "%s  %s", head, tail)
            return
        parts = [
            head,
            *(f"{name} {format_with_stderr(line, name)}" for name in task_metrics(line) if name not in self._leading),
        ]
        parts += ["(training scores, as all of this data is trained on)"] if line.get("is_training_score") else []
        parts += [f"{line['truncated_share']:.0%} of replies cut short"] if line.get("truncated_share") else []
        parts += [f"perplexity {line['perplexity']:.2f}"] if line["perplexity"] is not None else []
        parts += [f"{line['bits_per_byte']:.3f} bits/byte"] if line["bits_per_byte"] is not None else []
        parts += [f"{name} {loss:.4f}" for name, loss in line["sources"].items() if len(line["sources"]) > 1]
        log.info("  ".join(parts))

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _figures(self, line: Line) -> str:
        parts = [f"{name} {'none' if line.get(name) is None else format(line[name], '.3f')}" for name in self._leading]
        if (
            "reward" in self._leading and {"no_signal_share", "reply_tokens"} <= line.keys()
        ):  # RL's loss is near 0 by construction
            parts.append(f"no signal {line['no_signal_share']:.0%}")
            if "episode_turns" not in line:
                return "  ".join([*parts, f"reply {line['reply_tokens']:.0f} tokens"])
            return "  ".join(
                [*parts, *(f"{name} {line[f'episode_{name}']:.2f}" for name in ("turns", "calls", "errors"))]
            )
        return "  ".join([*parts, f"loss {line['loss']:.4f}"])

    def _time_left(self, step: int) -> timedelta:
        return timedelta(seconds=round((self._last_step - step) * self._step_seconds))


class RowProgress:
    """Shows progress through a known number of rows that are being answered or scored, on stderr."""

    def __init__(self, done: int, total: int, is_shown: bool = True) -> None:
        self._first, self._done, self._total, self._tokens = done, done, total, 0
        self._started = self._said_at = time.monotonic()
        self._bar = _new_bar(done, total, sys.stderr) if is_shown else None

    def add(self, tokens: int, rows: int = 1) -> None:
        self._done, self._tokens, now = self._done + rows, self._tokens + tokens, time.monotonic()
        seconds = max(now - self._started, 1e-9)
        left = timedelta(seconds=round(seconds * (self._total - self._done) / (self._done - self._first)))
        text = (f"{self._tokens / seconds:,.0f} tokens/s  " if self._tokens else "") + f"{left} left"
        if self._bar:
            self._bar.show(self._done, text)
        elif now - self._said_at > PLAIN_LINE_SECONDS or self._done == self._total:
            self._said_at = now
            log.info("%s of %s  %s", f"{self._done:,}", f"{self._total:,}", text)

    def close(self) -> None:
        if self._bar:
            self._bar.close()
