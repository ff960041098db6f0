"""The losses, gradients and figures of score heads, against plain transformers, TRL and scikit-learn."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.methods.heads import plain
from tests.support import helpers
from treadle.checkpoint.shards import newest_checkpoint
from treadle.distributed.ranks import Ranks
from treadle.evaluation.heads.measures import measured
from treadle.inference.scorer import Scored
from treadle.types import ScoreHead

ROWS = 12
# With a rate of 0 the saved weights are those of the start, and with these betas AdamW's moment is the gradient.
ONE_STEP = {
    "lora": None,
    "data.split": [1, 0, 0],
    "data.shuffle": False,
    "train.steps": 1,
    "train.global_batch": ROWS,
    "optim.lr": 0,
    "optim.clip": None,
    "optim.betas": [0, 0.9],
    "train.micro_batch": 5,
    "data.seq_len": 256,
}


def plain_loss(kind, model, tokenizer, rows):
    if kind == "reward":
        rewards = plain.scores(model, tokenizer, rows).view(-1, 2)
        return -torch.nn.functional.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()
    ids = model.config.label2id
    label = {"single": ids.get, "multi": lambda names: [float(name in names) for name in ids], "number": float}[kind]
    inputs = tokenizer(plain.texts_of(rows, tokenizer), padding=True, return_tensors="pt")
    return model(**inputs, labels=torch.tensor([label(row["label"]) for row in rows])).loss


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "llama") for kind in ("reward", "single", "multi", "number")),
        *(pytest.param("reward", name, marks=pytest.mark.exhaustive) for name in ("bloom", "gemma2", "qwen3_5_text")),
        *(pytest.param("single", name, marks=pytest.mark.exhaustive) for name in ("gpt2", "mixtral")),
    ],
)
def test_the_loss_and_its_gradients_are_those_of_plain_transformers(kind, name, train, rows_of, tiny_model):
    run = train(kind, ONE_STEP | {"model.path": tiny_model(name)})
    model = AutoModelForSequenceClassification.from_pretrained(run / "final")
    model.get_input_embeddings().padding_idx = None  # The pad token also ends each turn, so its embedding trains.
    loss = plain_loss(kind, model, AutoTokenizer.from_pretrained(run / "final"), rows_of[kind][:ROWS])
    loss.backward()

    assert helpers.column(run) == pytest.approx([loss.item()], abs=1e-5)
    stored = load_file(next(newest_checkpoint(run / "checkpoints", Ranks()).path.glob("rank-*.safetensors")))
    ours = torch.cat([stored[f"{key}:exp_avg"].flatten() for key, _ in model.named_parameters()])
    theirs = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert theirs.norm() > 0 and (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.exhaustive
def test_the_reward_loss_is_that_of_trl(train, rows_of, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    start = train("reward", {"lora": None, "output": tmp_path / "start"}) / "final"
    run = train("reward", ONE_STEP | {"model.path": start, "reward.center": 0.1, "reward.margin": 0.3})
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [
        {name: [{"role": role, "content": row[name]}] for name, role in roles.items()} | {"margin": 0.3}
        for row in rows_of["reward"][:ROWS]
    ]
    settings = {"per_device_train_batch_size": ROWS, "max_steps": 1, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"center_rewards_coefficient": 0.1, "use_cpu": True, "bf16": False, "report_to": "none"}
    trainer = trl.RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(start),
        trl.RewardConfig(str(tmp_path / "trl"), **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(start),
    )
    assert helpers.column(run) == pytest.approx([trainer.train().training_loss], abs=1e-5)
    assert helpers.column(run, "grad_norm") == pytest.approx([trainer.state.log_history[0]["grad_norm"]], rel=1e-4)


def jackknife_error(figure, *columns):
    without = [figure(*(np.delete(each, row, 0) for each in columns)) for row in range(len(columns[0]))]
    return np.sqrt((len(without) - 1) * np.var(without))


@pytest.mark.parametrize("kind", ["single", "multi", "number"])
def test_the_figures_and_their_errors_are_those_of_scikit_learn(kind):
    metrics, draw, names = pytest.importorskip("sklearn.metrics"), np.random.default_rng(0), np.array(["a", "b", "c"])
    scores = draw.normal(size=(30, 1 if kind == "number" else 3)).astype(np.float32)
    if kind == "number":
        expected, predicted = scores[:, 0] + draw.normal(size=30), scores[:, 0]
        cells, figures = list(map(str, expected)), {"r2": metrics.r2_score}
    else:
        figures = {
            "accuracy": metrics.accuracy_score,
            "macro_f1": lambda *both: metrics.f1_score(*both, average="macro"),
        }
    if kind == "single":  # One row has a label that the head lacks.
        expected, predicted = np.append(draw.choice(names, 29), "new"), names[scores.argmax(1)]
        cells = [name.upper() for name in expected]
    if kind == "multi":
        expected, predicted = draw.random((30, 3)) < 0.4, scores > 0
        cells = ["; ".join(names[row]) for row in expected]
    head = ScoreHead(kind, ("value",) if kind == "number" else tuple(names.tolist()))

    score = measured(head, {"rows": Scored([{"label": cell} for cell in cells], scores)}).score

    assert score.metrics == pytest.approx({name: f(expected, predicted) for name, f in figures.items()}, abs=1e-6)
    errors = {name: jackknife_error(figure, expected, predicted) for name, figure in figures.items()}
    assert score.standard_errors == pytest.approx(errors, abs=1e-6)
