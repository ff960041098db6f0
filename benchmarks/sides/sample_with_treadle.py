"""This side samples with treadle's sampler, at its defaults."""

import json
from itertools import cycle
from pathlib import Path

from turns import SETTINGS, finish_step, wait_for_start

import treadle
from treadle.inference.sampler import Request, Sampling

wait_for_start()
overrides = [f"train.device={SETTINGS['device']}", *SETTINGS.get("overrides", ())]
sampler = treadle.load(SETTINGS["model"], overrides).sampler
works = [
    [Request(ids, seed) for seed, ids in enumerate(json.loads(Path(SETTINGS[key]).read_text()))]
    for key in ("prompts", "next_prompts")
    if key in SETTINGS
]
list(sampler.sample(works[0][:2], Sampling(2)))
finish_step(0, 0)
for requests in cycle(works):
    sampler.engine.reset()  # so that no step finds its prompts in the cache
    replies = sampler.sample(requests, Sampling(SETTINGS["max_tokens"], SETTINGS["temperature"]))
    finish_step(sum(len(reply.ids) for reply in replies), 0)
