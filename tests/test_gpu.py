"""Run with `pytest -m gpu`. Nothing here downloads anything."""

import pytest
import torch

from tests.helpers import assert_same_run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.05)])
@pytest.mark.parametrize(("name", "lora"), [("llama", False), ("mistral", True), ("gemma2", False)])
def test_the_gpu_follows_the_cpu(name, lora, precision, tolerance, compile, finetune, tiny_model, tmp_path):
    common = {"model.path": tiny_model(name)} | ({} if lora else {"lora": None})
    expected = finetune(common).output
    on_gpu = {
        "train.device": "cuda",
        "train.precision": precision,
        "train.compile": compile,
        "output": tmp_path / "gpu",
    }
    finetune(common | on_gpu | {"train.stop_at": 3})
    assert_same_run(finetune(common | on_gpu).output, expected, tolerance)


def test_nothing_in_a_step_waits_for_the_device(finetune, monkeypatch):
    from treadle import loop
    from treadle.backends.single import Single

    def without_syncs(function):
        def strict(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return strict

    monkeypatch.setattr(loop, "_accumulate", without_syncs(loop._accumulate))
    monkeypatch.setattr(Single, "step", without_syncs(Single.step))
    assert finetune({"train.device": "cuda", "train.precision": "bf16"}).finished
