import json
import multiprocessing
import os
import random
import signal
import socket
import time
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from treadle import Recipe
from treadle.recipe.parsing import leaves

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is not here")

DEVICE = os.environ.get("TREADLE_TEST_DEVICE", "cuda")  # of the GPU tests; `make gpu` tries them on a CPU
QUICK = {
    "log.every": 1,
    "log.to": [],
    "log.samples": 0,
    "eval.every": 0,
    "train.precision": "fp32",
    "train.device": "cpu",
}
WORDS = ["the", "loom", "weaves", "a", "red", "thread", "and", "wool", "under", "seven", "shuttles", "naïve", "布"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
ARCHITECTURES = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 16},
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 256,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
    "gpt_neox": {key: value for key, value in _DECODER.items() if key != "num_key_value_heads"},
    "gemma2": _DECODER
    | {
        "head_dim": 8,
        "sliding_window": 8,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "mistral": _DECODER | {"sliding_window": 8},
    "mixtral": _DECODER | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1},
    "qwen3_5_text": _DECODER
    | {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # it takes its own forward pass
    "phi": _DECODER,  # a head with a bias
    "cohere": _DECODER | {"logit_scale": 0.25},
}
LESS_TESTED = {  # tests/model/architectures covers their training
    "gemma3_text": _DECODER
    | {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6, "sliding_window": 8},
    "phi3": _DECODER,
    "qwen3_moe": _DECODER
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
}


class Ternary(float):
    """A tolerance for runs in which a difference in the last bit can move a weight or an activation to the next level.
    Once a weight has tipped, gradient norms part more than losses do, so those of later steps have a wider one."""

    first_steps, later_norms = 3, 0.1


TERNARY_TOLERANCE = Ternary(0.02)

# Forked from a server that has done the slow imports, a real process starts in a moment.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.support.preloads"])
processes.set_forkserver_preload = lambda modules: None  # or a first test with `nproc` would put fewer in their place


def sentence(draw, most_words):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most_words)))


def make_tokenizer(template=CHATML):
    """ChatML, whose pad token is its end-of-turn token."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_backend()),
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


@cache
def _trained_backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=319,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    draw = random.Random(0)
    backend.train_from_iterator([f"user\n{sentence(draw, 9)}\nassistant" for _ in range(200)], trainer)
    return backend.to_str()


def tiny_config(name, **changes):
    ids = {"vocab_size": len(make_tokenizer()), "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    return AutoConfig.for_model(
        name, **(ARCHITECTURES | LESS_TESTED)[name] | ids | {"initializer_range": 0.1} | changes
    )


def save_tiny_model(name, folder, **changes):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config(name, **changes)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def recipe(name, overrides, changes=()):
    values = dict(leaves(overrides))
    for key, value in dict(changes).items():
        values = {known: kept for known, kept in values.items() if not known.startswith(f"{key}.")} | {key: value}
    return Recipe.load(name, values)


def arguments(overrides):
    return [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics(output, split="train"):
    lines = map(json.loads, (Path(output) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if split in (None, line["split"])]


def column(output, key="loss", split="train"):
    return [line[key] for line in metrics(output, split)]


def curve(output):
    """All of metrics.jsonl that does not depend on the clock."""
    return [
        {
            k: v
            for k, v in line.items()
            if k not in ("seconds", "tokens_per_s", "mfu", "peak_memory_bytes", "waiting_seconds")
        }
        for line in metrics(output, None)
    ]


def weights(folder, variant=""):
    tensors = {
        name: tensor
        for file in sorted(Path(folder).glob(f"*model*{variant}*.safetensors".replace("**", "*")))
        for name, tensor in load_file(file).items()
    }
    assert tensors
    return tensors


def assert_same_run(output, expected, tolerance):
    norms, expected_norms = (column(run, "grad_norm") for run in (output, expected))
    if isinstance(tolerance, Ternary):
        assert norms == pytest.approx(expected_norms, rel=tolerance.later_norms), output
        norms, expected_norms = norms[: tolerance.first_steps], expected_norms[: tolerance.first_steps]
    assert norms == pytest.approx(expected_norms, rel=tolerance), output
    for split in ("train", "valid"):
        assert column(output, split=split) == pytest.approx(column(expected, split=split), abs=tolerance), (
            output,
            split,
        )
    assert column(output, "tokens") == column(expected, "tokens")


def assert_identical_runs(output, expected):
    assert curve(output) == curve(expected)
    for name in ("final", "best"):
        torch.testing.assert_close(weights(output / name), weights(expected / name), rtol=0, atol=0)


def assert_identical_checkpoints(output, expected):
    """The newest ones: weights, optimizer state and the loss scaler, to the bit."""
    from treadle.checkpoint.shards import newest_checkpoint
    from treadle.distributed.ranks import Ranks

    contents = []
    for run in (output, expected):
        checkpoint = newest_checkpoint(run / "checkpoints", Ranks())
        files = {file.name: load_file(file) for file in checkpoint.path.glob("rank-*.safetensors")}
        assert any(":exp_avg" in name and values.any() for file in files.values() for name, values in file.items())
        contents.append([files, checkpoint.state["counters"], checkpoint.state["progress"]["step"]])
    torch.testing.assert_close(*contents, rtol=0, atol=0)


def events(profile):
    """A profiler's raw events. Its own `events()` builds a tree of them, which takes longer than the run."""
    return profile.profiler.kineto_results.events()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def start_command(*command):
    process = processes.Process(target=_main_as_from_a_terminal, args=([str(part) for part in command],))
    process.start()
    return process


def _main_as_from_a_terminal(command):
    """Under nohup, SIGHUP is ignored in every descendant, and treadle rightly leaves it so."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    _main(command)


def _main(command):
    from treadle.cli import main

    main(command)


def wait_for_steps(output, steps, alive=lambda: True):
    deadline = time.monotonic() + 300
    file = Path(output) / "metrics.jsonl"
    while not (file.exists() and file.read_text().count("\n") >= steps):
        assert time.monotonic() < deadline and alive(), f"{output} did not reach step {steps}"
        time.sleep(0.005)


def run_command(words, variables):
    """In a rank of a `Job`. Returns the exit code."""
    with mock.patch.dict(os.environ, variables), pytest.raises(SystemExit) as exit:
        _main(words)
    return exit.value.code


def rollouts(output, step=None):
    files = sorted((Path(output) / "rollouts").glob("*.jsonl"))
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert rows
    return [row for row in rows if step in (None, row["step"])]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
