"""Run with `make test-gpu`. Nothing here downloads anything."""

import pytest
import torch

from tests.helpers import TERNARY_TOLERANCE, assert_same_run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("precision", "tolerance", "compile"),
    [("fp32", 1e-4, False), ("bf16", 0.05, False), ("bf16", 0.05, True), ("fp16", 0.05, False)],
)
@pytest.mark.parametrize(("name", "lora"), [("llama", False), ("mistral", True), ("gemma2", False)])
def test_the_gpu_follows_the_cpu(name, lora, precision, tolerance, compile, finetune, tiny_model, tmp_path):
    common = {"model.path": tiny_model(name)} | ({"lora.alpha": 4} if lora else {"lora": None})  # mild enough for fp16
    expected = finetune(common).output
    on_gpu = {
        "train.device": "cuda",
        "train.precision": precision,
        "train.compile": compile,
        "output": tmp_path / "gpu",
    }
    finetune(common | on_gpu | {"train.stop_at": 3})
    assert_same_run(finetune(common | on_gpu).output, expected, tolerance)


@pytest.mark.parametrize("changes", [{}, {"parallel.backend": "fsdp"}, {"train.compile": True}])
def test_ternary_and_distilled(changes, ternarize, tmp_path):
    on_gpu = ternarize(changes | {"train.device": "cuda", "output": tmp_path / "gpu"}).output
    assert_same_run(on_gpu, ternarize().output, TERNARY_TOLERANCE)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"parallel.backend": "ddp"}, 1e-4),
        ({"parallel.backend": "fsdp"}, 1e-4),
        ({"parallel.offload": True}, 1e-4),
        ({"train.tf32": True}, 0.02),
    ],
)
def test_muon_from_scratch(changes, tolerance, pretrain, tmp_path):
    on_gpu = pretrain(changes | {"train.device": "cuda", "output": tmp_path / "gpu"}).output
    assert_same_run(on_gpu, pretrain().output, tolerance)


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
