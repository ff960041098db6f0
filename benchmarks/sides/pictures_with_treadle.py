"""This side times each step of `treadle finetune` on pictures. Its cache starts empty."""

from tower_clock import tower_seconds
from turns import SETTINGS, finish_step, wait_for_start

import treadle


def report_and_wait(run):
    trained = sum(parameter.numel() for parameter in run.model.parameters() if parameter.requires_grad)
    finish_step(SETTINGS["rows_per_step"], run.metrics["loss"], tower=tower_seconds(), trained=trained, plan=plan)


settings = {"model.path": SETTINGS["model"], "data.train": SETTINGS["data"], "output": SETTINGS["output"]}
settings |= {"data.max_pixels": SETTINGS["edge"] ** 2, "data.cache": f"{SETTINGS['output']}-cache"}
settings |= {"data.split": [1, 0, 0], "data.shuffle": False, "train.global_batch": SETTINGS["rows_per_step"]}
settings |= {"optim.lr": 2e-4, "optim.schedule": "constant", "optim.warmup_steps": 0, "log.every": 1}
settings |= {"train.device": SETTINGS["device"], "lora.train_tokens": []}
wait_for_start()
recipe = treadle.Recipe.load("finetune", settings)
plan = SETTINGS.get("plan") and treadle.plan(recipe)["memory_bytes_by_part"]
treadle.train(recipe, hooks=report_and_wait)
