"""This side samples with treadle's sampler, at its defaults."""

import json
from pathlib import Path

from turns import SETTINGS, finish_step, wait_for_start

import treadle
from treadle.inference.sampler import Request, Sampling

wait_for_start()
sampler = treadle.load(SETTINGS["model"], [f"train.device={SETTINGS['device']}"]).sampler
requests = [Request(ids, seed) for seed, ids in enumerate(json.loads(Path(SETTINGS["prompts"]).read_text()))]
list(sampler.sample(requests[:2], Sampling(2)))
finish_step(0, 0)
while True:
    replies = sampler.sample(requests, Sampling(SETTINGS["max_tokens"], SETTINGS["temperature"]))
    finish_step(sum(len(reply.ids) for reply in replies), 0)
