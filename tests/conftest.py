import json
import os
import random
from collections import defaultdict
from contextlib import suppress

import pytest
import torch

import treadle
from tests.support import helpers, shortcuts
from tests.support.jobs import jobs, stop_idle_jobs  # noqa: F401
from treadle.files import default_cache

with suppress(ImportError):  # the GPU tests need none, and an offline host may lack it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
    settings.load_profile("seeded")


# Otherwise gloo's polling thread preempts the one whose lock it needs, and spins, whenever ranks outnumber cores.
if hasattr(os, "SCHED_BATCH"):
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _mark_unsampled_cases(items):
    """Of a test that is marked `sampled(n)`, all cases but n, evenly spread, are exhaustive."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("exhaustive"):
            cases[item.function].append(item)
    for own in cases.values():
        (count,) = own[0].get_closest_marker("sampled").args
        kept = {(2 * number + 1) * len(own) // (2 * count) for number in range(count)}
        for item in (item for place, item in enumerate(own) if place not in kept):
            item.add_marker(pytest.mark.exhaustive)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    _mark_unsampled_cases(items)
    for item in items:
        if item.get_closest_marker("gpu") and helpers.DEVICE == "cuda" and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_runtest_logstart():
    stop_idle_jobs()
    shortcuts.spare_the_collector()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """Only the built kernels are shared between workers and kept. Their key covers their source and this CPU."""
    from huggingface_hub.constants import HF_HOME

    os.environ["HF_HOME"] = HF_HOME  # downloads stay where they are
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    if kept := getattr(pytestconfig, "cache", None):
        default_cache().mkdir()
        (default_cache() / "kernels").symlink_to(kept.mkdir("kernels"))


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@pytest.fixture(scope="session")
def text(inputs):
    draw = random.Random(0)
    path = inputs / "text.txt"
    path.write_text("".join(helpers.sentence(draw, 12) + ".\n" for _ in range(60)))
    return path


@pytest.fixture(scope="session")
def pairs():
    draw = random.Random(1)
    return [{"question": helpers.sentence(draw, 5), "answer": helpers.sentence(draw, 14)} for _ in range(48)]


@pytest.fixture(scope="session")
def chats(inputs, pairs):
    path = inputs / "chats.jsonl"
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path


@pytest.fixture(scope="session")
def tiny_model(inputs):
    """The folder of a tiny random model of the named architecture."""

    def folder(name="llama"):
        if not (inputs / name).exists():
            helpers.save_tiny_model(name, inputs / name)
        return inputs / name

    return folder


@pytest.fixture(scope="session")
def seeing_model(inputs):
    """The folder of a tiny random vision-language model of the named family."""
    from tests.support import seeing

    def folder(name="idefics3"):
        if not (inputs / f"seeing-{name}").exists():
            seeing.save_seeing_model(name, inputs / f"seeing-{name}")
        return inputs / f"seeing-{name}"

    return folder


@pytest.fixture(scope="session")
def album(inputs, pairs):
    """A folder of 12 pictures, with `rows.jsonl` about them. Some rows have two pictures, and some have none."""
    from tests.support import seeing

    names = seeing.write_pictures(folder := inputs / "album")
    shown = [[names[n % 12]] if n % 4 < 2 else [] if n % 4 == 2 else [names[n % 12], names[n % 5]] for n in range(24)]
    rows = [
        {"messages": [seeing.asking(pair["question"], *own), seeing.saying(pair["answer"])]}
        for pair, own in zip(pairs, shown, strict=False)
    ]
    helpers.write_jsonl(folder / "rows.jsonl", rows)
    return folder


@pytest.fixture
def looking(finetuning, seeing_model, album):
    """Overrides for a quick `finetune` on pictures."""
    return finetuning | {
        "model.path": str(seeing_model()),
        "data.train": str(album / "rows.jsonl"),
        "data.seq_len": 200,
    }


@pytest.fixture
def look(looking):
    return lambda changes=(), command="finetune", **options: treadle.train(
        helpers.recipe(command, looking, changes), **options
    )


@pytest.fixture
def encoded(monkeypatch):
    """The digests of the pictures that go through a model's tower, without the self-check's, which are data URLs."""
    from treadle.model.vision.encoder import Vision

    digests, encode = [], Vision._encoded

    def noting(self, pictures, device):
        digests.extend(each.digest for each in pictures if not each.source.startswith("data:"))
        return encode(self, pictures, device)

    monkeypatch.setattr(Vision, "_encoded", noting)
    return digests


@pytest.fixture
def pretraining(text, tmp_path):
    """Overrides for a quick `pretrain`."""
    return helpers.QUICK | {
        "output": str(tmp_path / "run"),
        "model.preset": "tiny",
        "data.train": str(text),
        "data.seq_len": 32,
        "data.split": [85, 15, 0],
        "tokenizer.vocab_size": 280,
        "model.config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
        "train.steps": 12,
        "train.global_batch": 5,
    }


@pytest.fixture
def finetuning(chats, tiny_model, tmp_path):
    """Overrides for a quick `finetune`."""
    return helpers.QUICK | {
        "output": str(tmp_path / "run"),
        "model.path": str(tiny_model()),
        "data.train": str(chats),
        "data.seq_len": 96,
        "data.split": [85, 15, 0],
        "lora.r": 4,
        "optim.lr": 3e-3,
        "train.steps": 6,
        "train.global_batch": 3,
    }


@pytest.fixture
def pretrain(pretraining):
    return lambda changes=(), **options: treadle.train(helpers.recipe("pretrain", pretraining, changes), **options)


@pytest.fixture
def finetune(finetuning):
    return lambda changes=(), **options: treadle.train(helpers.recipe("finetune", finetuning, changes), **options)


@pytest.fixture
def any_tuning(finetuning):
    """Overrides for a quick run of any command that starts from a trained model."""
    return {key: value for key, value in finetuning.items() if key != "lora.r"}


@pytest.fixture
def ternarizing(any_tuning):
    """Overrides for a quick `ternarize` of every layer, on the data alone."""
    return any_tuning | {"ternary.own_text": 0, "ternary.keep_float": []}


@pytest.fixture
def ternarize(ternarizing):
    return lambda changes=(): treadle.train(helpers.recipe("ternarize", ternarizing, changes))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit code, stdout and stderr."""
    from treadle.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def caller(inputs):
    """The folder of a model that calls tools at random. `agents.py` and `tasks.jsonl` are beside it."""
    from tests.support import callers

    (inputs / "agents.py").write_text(callers.CODE)
    callers.write_tasks(inputs / "tasks.jsonl")
    return callers.save_caller(inputs / "caller")


@pytest.fixture
def playing(caller, inputs, tmp_path):
    """Overrides for a quick `grpo` in episodes, which lack only the tools, environment or agent."""
    own = {"output": str(tmp_path / "run"), "model.path": str(caller), "data.train": str(inputs / "tasks.jsonl")}
    own |= {"rl.group_size": 4, "rl.max_tokens": 4, "rl.max_turns": 4, "train.steps": 3, "train.global_batch": 3}
    return helpers.QUICK | own | {"data.split": [85, 15, 0], "lora.r": 4, "optim.lr": 3e-3}


@pytest.fixture
def play(playing):
    return lambda changes=(), **options: treadle.train(helpers.recipe("grpo", playing, changes), **options)
