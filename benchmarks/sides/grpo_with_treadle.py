"""This side runs `treadle grpo`, and takes one step at each turn."""

import importlib

from rewards import tools_of
from turns import SETTINGS, finish_step, wait_for_start

import treadle


def report(run):
    names = {
        "reply": "reply_tokens",
        "no_signal": "no_signal_share",
        "calls": "episode_calls",
        "waiting": "waiting_seconds",
    }
    finish_step(1, run.metrics["reward"], **{short: run.metrics.get(name) for short, name in names.items()})


module, _, name = SETTINGS["reward"].partition(":")
settings = {"model.path": SETTINGS["model"], "data.train": SETTINGS["data"], "output": SETTINGS["output"]}
settings |= {"data.split": [1, 0, 0], "data.shuffle": False, "train.global_batch": SETTINGS["prompts_per_step"]}
settings |= {"rl.max_tokens": SETTINGS["max_tokens"], "optim.lr": SETTINGS["lr"], "train.device": SETTINGS["device"]}
settings |= {"rl.max_turns": SETTINGS["max_turns"]} if "tools" in SETTINGS else {}
wait_for_start()
treadle.train(
    treadle.Recipe.load("grpo", settings),
    rewards=getattr(importlib.import_module(module), name),
    tools=tools_of(SETTINGS),
    hooks=report,
)
