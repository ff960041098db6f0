"""A run on its own replies is the same anywhere, resumes, and ends in a model."""

import json
import signal

import pytest
from safetensors.torch import save_file

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, column, rollouts
from treadle.model.wrapper import ModelWithLoss

LAYOUTS = {
    "micro-batch": (1, {"train.micro_batch": 1, "eval.micro_batch": 3}),
    "ddp": (3, {"parallel.backend": "ddp"}),
    "fsdp": (2, {"parallel.backend": "fsdp"}),
    "deepspeed-3": (2, {"parallel.zero_stage": 3}),
    "deepspeed-2": (3, {"parallel.zero_stage": 2}),
}
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.mark.parametrize(
    "changes",
    [
        {"rl.kl": 0.1},
        pytest.param({"rl.kl": 0.1, "lora": None, "optim.lr": 1e-3, "rl.advantage": "rloo"}, marks=EXHAUSTIVE),
        pytest.param({"rl.advantage": "dr_grpo", "rl.temperature": 0.7, "train.global_batch": 2}, marks=EXHAUSTIVE),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "names",
    [("micro-batch", "ddp", "fsdp"), pytest.param(("deepspeed-3", "deepspeed-2"), marks=EXHAUSTIVE)],
    ids="-".join,
)
def test_the_same_rollouts_and_updates_anywhere(changes, names, grpo, rewarding, rewards, jobs, tmp_path):
    functions = ["rare"] if "train.global_batch" in changes else ["rare", "by_row"]  # some ranks then have no work
    common = changes | {"train.steps": 5, "rl.rewards": [f"{rewards}:{name}" for name in functions]}
    expected = grpo(common).output
    assert max(column(expected, "grad_norm")) > 0.01 and max(column(expected, "no_signal_share")) > 0
    for name in names:
        ranks, layout = LAYOUTS[name]
        recipe = helpers.recipe("grpo", rewarding, common | layout | {"output": tmp_path / name})
        output = (jobs[ranks].train if ranks > 1 else treadle.train)(recipe).output
        assert rollouts(output) == rollouts(expected)
        helpers.assert_same_run(output, expected, 1e-4)
        ours, theirs = (helpers.weights(each / "final") for each in (output, expected))
        assert all((ours[key] - theirs[key]).norm() <= 1e-3 * theirs[key].norm() for key in theirs)


def test_a_group_that_is_too_large_for_a_micro_batch_is_divided(grpo, tmp_path, monkeypatch):
    common = {"rl.group_size": 24, "train.steps": 2, "eval.at_start": False}
    expected, sizes = grpo(common).output, []
    monkeypatch.setattr("treadle.planning.auto.MOST_TOKENS", {"cpu": 128})
    monkeypatch.setattr(
        ModelWithLoss,
        "_packed",
        lambda self, batch, run=ModelWithLoss._packed: sizes.append(len(batch.lengths)) or run(self, batch),
    )
    helpers.assert_same_run(grpo(common | {"output": tmp_path / "divided"}).output, expected, 1e-4)
    assert 1 < max(sizes) < 24


def test_it_resumes_bit_for_bit_after_a_kill(cli, rewarding, tmp_path):
    settings = rewarding | {"rl.kl": 0.1, "train.steps": 16, "checkpoint.every": 2, "eval.every": 8}
    process = helpers.start_command("grpo", *arguments(settings))
    helpers.wait_for_steps(tmp_path / "run", 8, process.is_alive)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not (tmp_path / "run/final").exists()
    code, out, _ = cli("grpo", *arguments(settings))
    assert code == 0 and "Resuming after" in out
    cli("grpo", *arguments(settings | {"output": tmp_path / "whole"}))
    helpers.assert_identical_runs(tmp_path / "run", tmp_path / "whole")
    assert rollouts(tmp_path / "run") == rollouts(tmp_path / "whole")


def test_rollouts_come_from_the_current_weights(grpo, tmp_path):
    still, moved = (grpo({"optim.lr": lr, "output": tmp_path / str(lr)}).output for lr in (0, 0.05))
    assert rollouts(still, 1) == rollouts(moved, 1) and rollouts(still, 2) != rollouts(moved, 2)


def test_the_kl_reference_is_an_sft_adapter_and_not_its_base(grpo, finetune, tmp_path):
    adapter = finetune({"output": tmp_path / "sft", "optim.lr": 0.02}).output
    first, _, last = column(grpo({"model.path": adapter, "rl.kl": 0.1, "optim.lr": 0.01}).output, "kl")
    assert first < 1e-9 and last > 1e-3


def test_the_kl_starts_at_zero_while_a_model_turns_ternary(grpo):
    changes = {"lora": None, "ternary.warmup_steps": 2, "rl.kl": 0.1, "train.steps": 2, "eval.at_start": False}
    assert column(grpo(changes).output, "kl")[0] < 1e-6


def test_equal_rewards_cost_no_training(grpo, monkeypatch, capsys):
    trained = []
    monkeypatch.setattr(
        ModelWithLoss,
        "_packed",
        lambda self, batch, run=ModelWithLoss._packed: (
            trained.extend(batch.lengths * ("advantage" in batch.fields)) or run(self, batch)
        ),
    )

    def flat(completion_ids, trainer_state):
        """0.1 is a value whose sum rounds. In the second step, one group has a signal."""
        return [0.1 + (trainer_state.global_step == 1 and number == 0) for number in range(len(completion_ids))]

    output = grpo({"rl.rewards": [], "rl.group_size": 3}, rewards=flat).output
    assert len(trained) == 3 and "2 steps made no update" in capsys.readouterr().out
    assert column(output, "no_signal_share") == pytest.approx([1, 2 / 3, 1])
    grpo({"rl.rewards": [], "train.steps": 1, "eval.at_start": False}, rewards=flat, restart=True)
    assert "Nothing was learnt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"model.load_in_4bit": True, "rl.kl": 0.001}),
        pytest.param("mixtral", {"rl.advantage": "rloo", "lora.train_also": "lm_head"}, marks=EXHAUSTIVE),
        pytest.param("llama", {"lora": None, "ternary": {}, "rl.kl": 0.001, "optim.lr": 3e-3}, marks=EXHAUSTIVE),
    ],
    ids=str,
)
def test_it_learns(name, changes, grpo, tmp_path):
    """A random model's logits are so small that, under a frozen head, the reward levels off near 0.6 from a start near
    0.5. With a larger gain in the last norm, the layers below can make a token likely, as in a trained model."""
    tensors = helpers.weights(base := helpers.save_tiny_model(name, tmp_path / "base"))
    tensors["model.norm.weight"] = 4 * tensors["model.norm.weight"]
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, base / "model.safetensors", {"format": "pt"})
    settings = {"model.path": base, "train.steps": 10, "rl.group_size": 32, "optim.lr": 0.02}
    first, last = column(grpo(settings | changes).output, "reward", "valid")
    assert last > first + 0.2


def test_the_commands(cli, rewarding, rewards, pairs, tmp_path):
    settings = rewarding | {"rl.rewards": ["contains", f"{rewards}:odd"], "rl.weights": [2, -1]}
    (example,) = json.loads(cli("inspect", "grpo", *arguments(settings), "--examples", 1, "--json")[1])["examples"]
    prompt = helpers.make_tokenizer().decode(example["input_ids"])
    assert prompt == f"<|im_start|>user\n{pairs[0]['question']}<|im_end|>\n<|im_start|>assistant\n"
    assert example["reference"] == pairs[0]["answer"]
    assert "with the reference" in cli("inspect", "grpo", *arguments(settings))[1]
    plan = json.loads(cli("plan", "grpo", *arguments(settings), "--json")[1])
    assert (plan["global_batch"], plan["tokens"]) == (3, 3 * 3 * 4 * 5)
    judged = {"eval.metrics": "contains", "eval.max_tokens": 2, "log.samples": 1}
    code, out, _ = cli("grpo", *arguments(settings | judged))
    assert code == 0 and "train  reward -0." in out and "reward: -0." in out
    for line in helpers.metrics(run := tmp_path / "run", None):
        assert line["reward"] == pytest.approx(2 * line["contains"] - line["odd"]) and 4 < line["reply_tokens"] <= 5
        assert {"truncated_share", "no_signal_share"} < line.keys()
        assert ("greedy_contains" in line) == (line["split"] == "valid")
    assert column(run, "reward")[0] == pytest.approx(sum(row["scores"]["reward"] for row in rollouts(run, 1)) / 12)
    assert json.loads((run / "samples.json").read_text())["samples"][0]["prompt"].endswith("assistant\n")
    page = (run / "report.html").read_text()
    assert page.split("<h3>")[1].startswith("Reward") and "12 of the 12 samples of step 3" in page
    assert "by RL (grpo)" in (treadle.export_model(run, "hf", tmp_path / "export") / "README.md").read_text()
    longer = settings | {"train.steps": 4}
    assert "rl.group_size was 4" in cli("grpo", *arguments(longer | {"rl.group_size": 2}))[2]
    del longer["rl.rewards"]  # a checkpoint never supplies code
    assert "rl.rewards was ['contains', 'odd']" in cli("grpo", *arguments(longer))[2]


def test_prompts_without_room_are_counted(grpo, tmp_path, capsys):
    rows = [{"prompt": text} for text in ("wool", "布 " * 90, "", "a" + "!" * 9)]
    file = helpers.write_jsonl(tmp_path / "prompts.jsonl", [row | {"id": 1} for row in rows])
    output = grpo({"data.train": file, "data.split": [1, 0, 0], "data.seq_len": 20, "train.steps": 1}).output
    assert "1 with less room than the longest reply, 2 skipped" in capsys.readouterr().err
    assert {row["prompt"] for row in rollouts(output)} == {"wool", rows[3]["prompt"]}
    assert column(output, "reply_tokens")[0] < 5


@pytest.mark.parametrize(
    ("command", "layout"),
    [("finetune", "fsdp"), ("ternarize", "ddp"), pytest.param("finetune", "deepspeed-3", marks=EXHAUSTIVE)],
)
@pytest.mark.exhaustive
def test_on_policy_distillation_learns_and_is_the_same_anywhere(
    command, layout, any_tuning, tiny_model, jobs, tmp_path
):
    settings = {"distill.on_policy": True, "distill.max_tokens": 6, "train.global_batch": 8, "eval.at_start": True}
    # A calibrated student starts too near its teacher to gain in six steps.
    settings |= {"distill.teacher": tiny_model("qwen2")} if command == "finetune" else {"ternary.calibration_tokens": 0}

    def recipe(changes):
        return helpers.recipe(command, any_tuning, settings | changes)

    treadle.train(recipe({"train.stop_at": 3}))
    resumed, whole = treadle.train(recipe({})).output, treadle.train(recipe({"output": tmp_path / "whole"})).output
    helpers.assert_identical_runs(resumed, whole)
    first, last = column(whole, split="valid")
    assert last < 0.95 * first
    ranks, changes = LAYOUTS[layout]
    spread = jobs[ranks].train(recipe(changes | {"output": tmp_path / layout})).output
    if command == "finetune":
        helpers.assert_same_run(spread, whole, 1e-4)
    else:  # rounding can move a level, and so a sample
        assert column(spread) == pytest.approx(column(whole), abs=helpers.TERNARY_TOLERANCE)


def test_lines_of_text_are_continued_by_a_model_that_does_not_chat(pretrain, text, tmp_path):
    settings = {"model.path": pretrain({"train.steps": 1}).output, "data.train": text, "output": tmp_path / "student"}
    recipe = helpers.recipe("ternarize", helpers.QUICK | settings, {"distill.on_policy": True, "train.steps": 2})
    model = treadle.load(treadle.train(recipe.replace({"distill.max_tokens": 3})).output)
    (example,) = treadle.inspect(recipe, examples=1)["examples"]
    assert not model.is_chat and model.saved.tokenizer.decode(example["input_ids"]) == text.read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl.top_p": 0.9}, "RL samples from all tokens"),
        ({"rl.temperature": 0}, "rl.temperature"),
        ({"rl.group_size": 1}, "rl.group_size"),
        ({"rl.rewards": []}, "No reward"),
        ({"rl.rewards": "final_numbr"}, "there is no reward final_numbr"),
        (
            {"rl.rewards": "final_number", "data.split_by": "position"},
            r"chats.jsonl, line \d+: final_number has nothing to compare with",
        ),
        ({"rl.weights": [1, 2]}, "2 values for 1 rewards"),
        ({"data.pack": True}, "Remove data.pack"),
        ({"data.seq_len": 4}, "All prompts of"),
        ({"preference.loss": "dpo"}, "preference=null"),
        ({"rl": None, "eval.best": "loss", "distill.on_policy": True}, "its own teacher"),
        ({"rl": None, "distill.on_policy": True, "distill.weight": 0.5}, "must be 1"),
        ({"rl": None, "distill.max_tokens": 9}, "add distill.on_policy=true"),
    ],
)
def test_what_has_no_meaning_is_refused(changes, message, grpo):
    with pytest.raises(treadle.InputError, match=message):
        grpo(changes)
