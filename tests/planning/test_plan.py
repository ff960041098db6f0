import json
from itertools import accumulate

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import helpers
from tests.support.helpers import arguments
from treadle.backends.single import Single
from treadle.model.loading.presets import PRESETS


@pytest.fixture
def plan(cli):
    def run(*words):
        code, out, err = cli("plan", *words, "--json")
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def eight_billion(tmp_path):
    """A configuration with no weights and no tokenizer."""
    AutoConfig.for_model(**PRESETS["llama-8b"] | {"max_position_embeddings": 131_072}).save_pretrained(tmp_path / "8b")
    return "ternary-r1-8b", f"model.path={tmp_path}/8b", "train.device=cuda", "--memory", "80GiB"


@pytest.mark.parametrize("name", ["finetune", "pretrain"])
def test_a_plan_counts_what_the_run_then_does(name, plan, cli, finetuning, pretraining, tmp_path):
    words = name, *arguments(finetuning if name == "finetune" else pretraining), "train.epochs=1.5", "train.steps=null"
    planned = plan(*words)
    assert not (tmp_path / "run").exists()
    assert cli("train", *words)[0] == 0
    last = helpers.metrics(tmp_path / "run")[-1]
    assert (planned["steps"], planned["tokens"], planned["fits"]) == (last["step"], last["tokens"], True)
    assert planned["trainable_parameters"] == sum(map(torch.numel, helpers.weights(tmp_path / "run/final").values()))
    assert planned["epochs"] == pytest.approx(1.5, abs=0.05)
    moments = [
        tensor
        for file in tmp_path.glob("run/checkpoints/*/rank*")
        for key, tensor in load_file(file).items()
        if tensor.ndim and ("exp_avg" in key or "momentum" in key)
    ]
    assert planned["memory_bytes_by_part"]["optimizer"] == sum(tensor.nbytes for tensor in moments)


def most_bytes_in_tensors(work):
    """As torch's allocator reports them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    changes = [event for event in helpers.events(profile) if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("largest", "width", "rows"), [("activations", 128, 32), ("optimizer", 384, 1)], ids=["many rows", "wide"]
)
def test_the_planned_peak_is_what_the_run_then_allocates(largest, width, rows, plan, pretrain, pretraining):
    """The part called runtime is for libraries and for holes in the heap, which are no tensors."""
    changes = {"model.config": {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4}}
    changes |= {"train.global_batch": rows, "train.micro_batch": rows, "train.steps": 2, "optim.name": "adamw"}
    planned = plan("pretrain", *arguments(pretraining | changes))
    parts = planned["memory_bytes_by_part"]
    runtime, measured = parts.pop("runtime"), most_bytes_in_tensors(lambda: pretrain(changes))
    assert max(parts, key=parts.get) == largest
    assert planned["peak_memory_bytes"] - runtime == pytest.approx(measured, rel=0.05)
    assert sum(parts.values()) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_cpu_plan_in_fp32_comes_from_a_trace(family, cli, finetuning, tmp_path):
    helpers.save_tiny_model(family, tmp_path / family)
    values = finetuning | {"model.path": tmp_path / family, "train.precision": "fp32", "lora": None}
    code, out, err = cli("plan", "finetune", *arguments(values))
    assert code == 0 and "activations" in out and "roughly" not in out + err


def test_gpt_300m_has_its_size_whatever_the_corpus(plan, text):
    assert 280e6 < plan("gpt-300m", "--data", text, "data.seq_len=32")["parameters"] < 320e6


def test_an_8b_ternary_run_from_its_configuration_alone(plan, eight_billion, tmp_path):
    few, many = (plan(*eight_billion, "--nproc", ranks) for ranks in (8, 512))
    with torch.device("meta"):
        floats = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "8b")).num_parameters()
    assert few["parameters"] == floats + 32 * (6 * 4096 + 14_336) + 4096
    assert (few["steps"], few["tokens"], few["epochs"], few["fits"], many["fits"]) == (4000, None, None, True, True)
    assert (few["global_batch"], many["global_batch"]) == (32, 2048)
    assert few["memory_bytes_by_part"]["optimizer"] == pytest.approx(12 * few["parameters"] / 8)
    assert many["memory_bytes_by_part"]["optimizer"] == pytest.approx(12 * few["parameters"] / 512, abs=1)


@pytest.mark.exhaustive
def test_following_the_advice_makes_it_fit(plan, cli, eight_billion):
    words = *eight_billion, "--nproc", 8, "train.recompute=false", "parallel.zero_stage=1"
    before = plan(*words)
    assert not before["fits"] and plan(*words, *before["advice"][-1].partition(":")[0].split())["fits"]
    shown = cli("plan", *words)[1]
    assert "does not fit" in shown and before["advice"][-1] in shown and "activations" in shown


def test_advice_keeps_the_global_batch(plan):
    words = "gpt-300m", "--data", "absent.txt", "--batch_size", 32, "--nproc", 2, "--backend", "ddp"
    words += "train.device=cuda", "--memory", "6GiB"
    advice = plan(*words)["advice"][-1].partition(":")[0]
    after = plan(*words, *advice.split())
    assert "micro_batch=1" in advice and (after["global_batch"], after["fits"]) == (64, True)


def test_running_out_of_memory_gives_the_plans_advice(plan, cli, pretraining, monkeypatch):
    words = "pretrain", *arguments(pretraining), "model.config.num_hidden_layers=24", "data.seq_len=128"
    words += "train.micro_batch=64", "train.global_batch=64"
    monkeypatch.setattr(Single, "accumulating", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
    code, _, err = cli("train", *words)
    advice = plan(*words, "--memory", "1MiB")["advice"][0].partition(":")[0]
    assert code == 1 and "Out of memory" in err and advice.startswith("train.micro_batch=1") and advice in err


@pytest.mark.parametrize("words", [["--memory", "lots"], ["--nproc", 0], ["--nproc", 2, "--backend", "single"]])
def test_bad_plans(words, cli):
    assert cli("plan", "pretrain", *words)[0] == 2


def test_the_host_counts_too(plan, cli, eight_billion):
    words = *eight_billion, "--nproc", 2, "--backend", "fsdp", "parallel.offload=true"
    roomy, short = (plan(*words, "--host-memory", size) for size in ("1TiB", "100GiB"))
    state = 16 * roomy["parameters"]  # weights, gradients and two moments
    assert roomy["fits"] and state < roomy["host_memory_bytes"] < 1.2 * state
    assert not short["fits"] and short["peak_memory_bytes"] < short["available_memory_bytes"]
    assert (
        any(line.startswith("2 such nodes") for line in short["advice"])
        and plan(*words, "--host-memory", "100GiB", "--nodes", 2)["fits"]
    )
    assert "an assumption that --host-memory replaces" in cli("plan", *words)[1]


def test_time_follows_from_the_stated_speeds(plan, eight_billion):
    words = *eight_billion, "--nproc", 8, "train.recompute=false", "--peak-tflops", 500, "--share-of-peak", 0.5
    free, slow = (plan(*words, "--link-gb-per-s", speed) for speed in (1e9, 10))
    by_token = 6 * (free["parameters"] - 128_256 * 4096) + 12 * 32 * 4096 * 12_288  # as in PaLM's appendix
    assert free["seconds"] == pytest.approx(4000 * 32 * 12_288 * by_token / (8 * 250e12), rel=0.01)
    traffic = 4000 * 4 * free["parameters"] * (2 + 2 + 4) * 7 / 8  # two gathers and a reduction for each micro-batch
    assert slow["seconds"] - free["seconds"] == pytest.approx(traffic / 10e9, rel=0.01)


def test_the_checkpoints_size(plan, cli, pretraining, tmp_path):
    cli("pretrain", *arguments(pretraining), "train.steps=1")
    written = sum(
        tensor.nbytes for file in tmp_path.glob("run/checkpoints/*/rank*") for tensor in load_file(file).values()
    )
    assert plan("pretrain", *arguments(pretraining))["checkpoint_bytes"] == written


@pytest.mark.exhaustive
def test_long_rows_get_advice_and_idle_ranks_a_warning(plan, cli, eight_billion):
    words = *eight_billion, "--nproc", 8, "--backend", "fsdp", "data.seq_len=131072", "--host-memory", "128GiB"
    assert (
        "MLP in tiles; compile" in plan(*words)["setup"]
        and "offloaded" in plan(*words, "--host-memory", "1TiB")["setup"]
    )
    words += "--memory", "48GiB"
    advice = plan(*words)["advice"]
    assert any("parallel.context=" in line for line in advice), advice
    assert plan(*words, *next(line for line in advice if "context" in line).partition(":")[0].split())["fits"]
    assert plan(*words, "parallel.context=8")["global_batch"] == plan(*words)["global_batch"] == 32
    assert "6 of the 8 ranks have no rows" in cli("plan", *words, "train.global_batch=2")[2]


def test_plan_does_not_count_samples_as_rows(cli, tiny_model, chats):
    words = f"model.path={tiny_model()}", f"data.train={chats}", "rl.rewards=final_number", "rl.group_size=2"
    code, _, errors = cli("plan", "grpo", *words, "train.global_batch=2", "--nproc", "8")
    assert code == 0 and "have no rows" not in errors
