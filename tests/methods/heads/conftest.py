import random

import pytest

import treadle
from tests.support import helpers

LABELS = {
    "single": lambda text: ["Red thread", "wool", "other"][len(text) % 3],
    "multi": lambda text: [word for word in ("red", "wool", "loom") if word in text],
    "number": lambda text: len(text) / 40,
}


@pytest.fixture(scope="session")
def rows_of(pairs):
    """The rows for each kind of head."""
    draw = random.Random(2)
    rows = {kind: [{"text": p["answer"], "label": label(p["answer"])} for p in pairs] for kind, label in LABELS.items()}
    rows["reward"] = [
        {"prompt": pair["question"], "chosen": pair["answer"], "rejected": "no " + helpers.sentence(draw, 9)}
        for pair in pairs
    ]
    return rows


@pytest.fixture
def recipe_for(finetuning, rows_of, tmp_path):
    """The recipe of a quick run with a kind of head, whose data is in KIND.jsonl."""

    def recipe(kind, changes=()):
        data = helpers.write_jsonl(tmp_path / f"{kind}.jsonl", rows_of[kind])
        common = finetuning | {"data.train": data, "train.steps": 4, "optim.warmup_steps": 0, "eval.every": 2}
        return helpers.recipe("reward" if kind == "reward" else "classify", common, changes)

    return recipe


@pytest.fixture
def train(recipe_for):
    return lambda kind, changes=(): treadle.train(recipe_for(kind, changes)).output
