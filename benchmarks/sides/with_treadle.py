"""treadle's side: an ordinary run. `plain_ternary` swaps in the straight-through layer that papers print.

With `plan`, each report also holds what `treadle plan` says of the run.
"""

import torch
from turns import SETTINGS, finish_step, wait_for_start

import treadle
from treadle.model.ternary import layers as ternary
from treadle.training import hooks


def plain_layer(layer, x):
    scale = layer.weight.abs().mean().clamp(min=1e-5)
    weight = layer.weight + ((layer.weight / scale).round().clamp(-1, 1) * scale - layer.weight).detach()
    levels = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
    x = x + ((x * levels).round().clamp(-128, 127) / levels - x).detach()
    return torch.nn.functional.linear(x, weight, layer.bias)


def log_and_wait(hook, progress, step, log=hooks.LogSteps.__call__):
    log(hook, progress, step)
    rates = {"flops_per_token": hook.gauges.flops_per_token, "mfu_per_speed": hook.gauges.read(1)["mfu"]}
    finish_step(step.tokens, step.metrics["loss"], **rates, plan=plan)


if SETTINGS.pop("plain_ternary", False):
    ternary._forward, ternary.Quantizer._prepare = plain_layer, lambda *_: None
hooks.LogSteps.__call__ = log_and_wait
is_planned = SETTINGS.pop("plan", False)
recipe = treadle.Recipe.load(SETTINGS.pop("recipe"), SETTINGS)
if recipe.lora:
    import peft  # noqa: F401  (now, as the peers do, and not in the time to the first step)
wait_for_start()
plan = None
if is_planned:
    planned = treadle.plan(recipe)
    plan = {key: planned[key] for key in ("setup", "peak_memory_bytes", "memory_bytes_by_part")}
treadle.train(recipe)
