"""Steps on pictures at full size on the null GPU. SmolVLM's tower needs values, so `make gpu` measures it."""

import pytest

from benchmarks.harness.seeing_models import SEEING
from tests.model.cuda.traced.cases import METHODS, PATHS, assert_planned

pytestmark = pytest.mark.traced


@pytest.mark.parametrize(
    ("model", "settings", "options"),
    [
        ("qwen3-vl-2b", PATHS["blocks"], {"gib": 24}),
        ("qwen3-vl-2b", PATHS["regions"] | {"model.train_vision": "all"}, {}),
        ("qwen3-vl-2b", PATHS["regions"] | METHODS["full"] | {"parallel.backend": "fsdp"}, {"ranks": 8}),
        ("gemma3-4b", PATHS["regions"], {"gib": 40}),
        ("gemma3-4b", PATHS["regions"] | {"model.train_vision": "projector"}, {}),
    ],
    ids=str,
)
def test_steps_on_pictures(model, settings, options, trace, record_property):
    rows = {"data.pack": True, "train.global_batch": 4 * options.get("ranks", 1), "log.samples": 0}
    result = trace(SEEING[model], settings | rows, steps=3, **options)
    step = result["steps"][-1]
    record_property("step", step)
    assert "own forward pass" not in result["log"] and result["devices"] == ["cuda:0"]
    assert result["threads"] == ["MainThread"], "the cache may still be written to after the run"
    assert_planned(result, record_property)
    assert step["fp32_flops"] <= 1e-3 * step["half_flops"] and step["graphs"] == result["steps"][-2]["graphs"]
    assert step["syncs"] == 1
