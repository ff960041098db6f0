"""TensorBoard and Weights & Biases. A tracker that fails is dropped, and training goes on."""

import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.errors import first_line, import_extra
from treadle.files import write_text
from treadle.metrics.records import Line, Sink
from treadle.recipe import Recipe

log = logging.getLogger(__name__)

WANDB_WAIT_SECONDS = 30


def start_trackers(recipe: Recipe, resumed_step: int) -> list[Sink]:
    settings, output = recipe.log, Path(recipe.output)
    starts: dict[str, Callable[[], Sink]] = {
        "tensorboard": lambda: TensorBoard(Path(settings.dir or output / "tensorboard"), resumed_step),
        "wandb": lambda: WeightsAndBiases(output, settings.project, settings.name or output.name, recipe.to_dict()),
    }
    return [Guarded(name, start) for name, start in starts.items() if name in settings.to]


class Guarded:
    def __init__(self, name: str, start: Callable[[], Sink]) -> None:
        self._name = name
        self._sink: Sink | None = None
        self._is_sound = True
        self._sink = self._attempt(start)

    def write(self, line: Line) -> None:
        if (sink := self._sink) and self._is_sound:
            self._attempt(lambda: sink.write(line))

    def close(self) -> None:
        if self._sink:
            self._attempt(self._sink.close)

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:  # a network, a login, a disk, or the tracker's own bug
            if self._is_sound:
                log.warning(
                    "%s failed, and gets no more metrics; metrics.jsonl has them all: %s", self._name, first_line(error)
                )
            self._is_sound = False
            return None


class TensorBoard:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=resumed_step + 1, flush_secs=10)

    def write(self, line: Line) -> None:
        for name, value in _scalars(line).items():
            self._writer.add_scalar(name, value, line["step"])

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """The run's id is kept in its folder, so every launch adds to one run."""

    def __init__(self, output: Path, project: str | None, name: str, recipe: dict[str, Any]) -> None:
        wandb = import_extra("wandb")
        id_file = output / "wandb" / "run-id"
        if not id_file.exists():
            write_text(id_file, uuid.uuid4().hex[:12])
        self._run = wandb.init(
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            reinit="create_new",
            project=project,
            name=name,
            dir=output,
            config=recipe,
            allow_val_change=True,
            settings=wandb.Settings(
                console="off", silent=True, init_timeout=WANDB_WAIT_SECONDS, login_timeout=WANDB_WAIT_SECONDS
            ),
        )
        log.info("Weights & Biases: %s", f"offline, in {id_file.parent}" if self._run.offline else self._run.url)

    def write(self, line: Line) -> None:
        # W&B drops a step that it already has, and a resumed run repeats a step exactly.
        self._run.log(_scalars(line), step=line["step"])

    def close(self) -> None:
        self._run.finish()


def _scalars(line: Line) -> dict[str, float]:
    scalars = {name: value for name, value in line.items() if isinstance(value, int | float) and name != "step"}
    scalars |= {f"loss/{name}": loss for name, loss in line.get("sources", {}).items()}
    return {f"{line['split']}/{name}": value for name, value in scalars.items()}
