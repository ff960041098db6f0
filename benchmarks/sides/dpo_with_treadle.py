"""An epoch of `treadle dpo`, timed from the start of the reference's pass to the end of the last step."""

from pathlib import Path

from turns import SETTINGS, finish_step

import treadle
from treadle.training.reference import Reference

pairs, compute = Path(SETTINGS["data"]).read_text().count("\n"), Reference.compute
Reference.compute = lambda *arguments: finish_step(0, 0) or compute(*arguments)


def report_at_the_end(run):
    if run.step * SETTINGS["pairs_per_step"] >= pairs:
        finish_step(pairs, run.metrics["loss"])


settings = {"model.path": SETTINGS["model"], "data.train": SETTINGS["data"], "output": SETTINGS["output"]}
settings |= {"data.split": [1, 0, 0], "data.shuffle": False, "train.global_batch": SETTINGS["pairs_per_step"]}
settings |= {"optim.lr": 5e-5, "optim.schedule": "constant", "optim.warmup_steps": 0, "train.device": "cpu"}
treadle.train(treadle.Recipe.load("dpo", settings), hooks=report_at_the_end)
