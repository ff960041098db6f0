"""This side samples with transformers, by `generate` on batches sorted by length, or by `generate_batch`."""

import json
from itertools import cycle
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig
from turns import SETTINGS, finish_step, wait_for_start

wait_for_start()
device, dtype = SETTINGS["device"], getattr(torch, SETTINGS["dtype"])
model = AutoModelForCausalLM.from_pretrained(SETTINGS["model"], dtype=dtype, device_map=device).eval()
stop, temperature = SETTINGS["stop_id"], SETTINGS["temperature"]
options = {"eos_token_id": stop, "pad_token_id": stop, "do_sample": bool(temperature)}
options |= {"temperature": temperature, "top_k": 0} if temperature else {}


def batched(prompts, max_tokens):
    prompts, replies = sorted(prompts, key=len), []
    config = GenerationConfig(max_new_tokens=max_tokens, cache_implementation=SETTINGS.get("cache"), **options)
    for start in range(0, len(prompts), SETTINGS["batch"]):
        batch = prompts[start : start + SETTINGS["batch"]]
        width = len(batch[-1])
        ids = torch.tensor([[stop] * (width - len(each)) + each for each in batch], device=device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in batch], device=device)
        rows = model.generate(ids, attention_mask=mask, generation_config=config)[:, width:].tolist()
        replies += [row[: row.index(stop) + 1] if stop in row else row for row in rows]
    return replies


def continuous(prompts, max_tokens):
    config = GenerationConfig(max_new_tokens=max_tokens, **options)
    results = model.generate_batch(prompts, config, ContinuousBatchingConfig(**SETTINGS["continuous"]))
    assert len(results) == len(prompts) and not any(result.error for result in results.values())
    return [result.generated_tokens for result in results.values()]


reply_to = continuous if "continuous" in SETTINGS else batched
works = [json.loads(Path(SETTINGS[key]).read_text()) for key in ("prompts", "next_prompts") if key in SETTINGS]
reply_to(works[0][:2], 2)
finish_step(0, 0)
for prompts in cycle(works):
    finish_step(sum(map(len, reply_to(prompts, SETTINGS["max_tokens"]))), 0)
