"""This side times each step of `treadle reward`."""

from turns import SETTINGS, finish_step, wait_for_start

import treadle

in_a_step = SETTINGS["pairs_per_step"]
settings = {"model.path": SETTINGS["model"], "data.train": SETTINGS["data"], "output": SETTINGS["output"]}
settings |= {"data.split": [1, 0, 0], "data.shuffle": False, "train.global_batch": in_a_step}
settings |= {"optim.lr": 1e-4, "optim.schedule": "constant", "optim.warmup_steps": 0}
wait_for_start()
treadle.train(
    treadle.Recipe.load("reward", settings | {"train.device": SETTINGS["device"]}),
    hooks=lambda run: finish_step(in_a_step, run.metrics["loss"]),
)
