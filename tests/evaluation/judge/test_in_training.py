import statistics
import zlib
from itertools import groupby

import pytest

import treadle
from tests.support import helpers
from treadle.errors import MetricError
from treadle.evaluation.judge import parameters_of_judges
from treadle.recipe.sweep_measure import measure_for

KEY = "sk-a-very-secret-key"


def by_checksum(reply, tries):
    number = zlib.crc32(reply.encode()) % 7
    return "3" if reply == "Hello." else 429 if number == 2 and tries == 1 else str(number)  # 0 and 6 are out of range.


def one(completions):
    return [1.0] * len(completions)


@pytest.fixture
def rewarding(finetuning, judge_file, stand_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_KEY", KEY)
    judge_file(address=stand_in.address, key_variable="MY_KEY")
    stand_in.behave = by_checksum
    own = {"rl.rewards": "judge:kind.yaml", "rl.group_size": 4, "rl.max_tokens": 5, "rl.advantage": "dr_grpo"}
    return finetuning | own | {"train.steps": 3, "data.split": [94, 6, 0], "data.cache": str(tmp_path / "cache")}


@pytest.fixture
def grpo(rewarding):
    return lambda changes=(): treadle.train(helpers.recipe("grpo", rewarding, changes), rewards=[one]).output


def test_grpo_leaves_unreadable_samples_out_of_their_groups_and_resumes_without_paying_again(grpo, stand_in, tmp_path):
    output = grpo()
    for line in helpers.metrics(output):
        samples = helpers.rollouts(output, line["step"])
        assert line["kind_unreadable"] == sum(each["scores"]["kind"] is None for each in samples)
        for _, group in groupby(samples, lambda each: each["group"]):
            scores, rewards, advantages = zip(
                *((each["scores"]["kind"], each["scores"]["reward"], each["advantage"]) for each in group), strict=True
            )
            mean = statistics.fmean([each for each in scores if each] or [0])
            assert list(rewards) == [each and each + 1 for each in scores]
            assert list(advantages) == pytest.approx([each - mean if each else 0 for each in scores])
    assert 0 < sum(helpers.column(output, "kind_unreadable")) < 36

    stand_in.questions.clear()
    stand_in.behave = lambda reply, tries: "1"
    grpo({"output": "again", "train.stop_at": 1})
    helpers.assert_identical_runs(grpo({"output": "again"}), output)
    assert not stand_in.questions

    assert not any(KEY.encode() in content for content in helpers.snapshot(tmp_path).values())
    assert f"judge:{tmp_path}/kind.yaml" in (output / "recipe.yaml").read_text()
    card = (output / "final" / "README.md").read_text()
    assert "`judge:./kind.yaml` (model-labelled)" in card
    assert str(tmp_path) not in card + (output / "final" / "treadle.json").read_text()
    assert "kind (sampled), model-labelled" in (output / "report.html").read_text()


def test_a_judged_reply_stays_text_in_the_report(grpo):
    output, markup = grpo({"train.steps": 1}), "<img src=x onerror=alert(1)>"
    (file,) = (output / "rollouts").iterdir()
    scores = {"reward": None, "kind": None}
    helpers.write_jsonl(file, [each | {"reply": markup, "scores": scores} for each in helpers.rollouts(output)])
    page = treadle.write_report(output).read_text()
    assert markup not in page and "&lt;img src=x" in page and "kind unreadable" in page


def test_a_refused_key_saves_the_run_and_a_checkpoint_never_supplies_the_judge(grpo, rewarding, stand_in, tmp_path):
    first_step = tmp_path / "run" / "rollouts" / "step-00000001.jsonl"
    stand_in.behave = lambda reply, tries: 401 if first_step.exists() else by_checksum(reply, tries)
    with pytest.raises(MetricError, match=r"key was refused(.|\n)*Step 1 is saved"):
        grpo()
    unnamed = {key: value for key, value in rewarding.items() if key != "rl.rewards"}
    with pytest.raises(treadle.InputError, match=r"rl\.rewards"):
        treadle.train(helpers.recipe("grpo", unnamed))
    stand_in.behave = by_checksum
    (tmp_path / "moved").mkdir()
    moved = (tmp_path / "kind.yaml").rename(tmp_path / "moved" / "kind.yaml")
    assert helpers.column(grpo({"rl.rewards": f"judge:{moved}"}), "step") == [1, 2, 3]


def test_an_edited_rubric_is_a_changed_measure_and_an_edited_bound_is_not(finetune, judge_file, stand_in):
    changes = {"eval.every": 1, "eval.max_tokens": 2, "eval.metric_rows": 2, "train.steps": 3}
    for step, keys in enumerate([{}, {"concurrency": 2}, {"rubric": "Be brief."}], 1):
        metric = f"judge:{judge_file(address=stand_in.address, **keys)}"
        output = finetune(changes | {"eval.metrics": metric, "train.stop_at": step}).output
    lines = helpers.metrics(output, "valid")
    assert [(line["kind"], line["kind_unreadable"]) for line in lines] == [(3, 0)] * 4
    assert [line.get("measure_changed") for line in lines] == [None, None, None, True]


def test_a_sweep_over_judges_is_not_ranked(finetuning):
    recipe = helpers.recipe("finetune", finetuning, {"eval.metrics": "judge:a/Kind.yaml"})
    assert measure_for(recipe, ["optim.lr"]) == ("Kind", None)
    assert measure_for(recipe, ["eval.metrics"]) == ("Kind", "eval.metrics")


def test_a_local_judge_is_planned_for_and_rewards_a_run(rewarding, judge_file, judge_model):
    name = f"judge:{judge_file(model=str(judge_model), max_tokens=200)}"
    recipe = helpers.recipe("grpo", rewarding, {"train.steps": 1, "rl.group_size": 2})
    size = sum(tensor.numel() for tensor in helpers.weights(judge_model).values())
    assert parameters_of_judges([name, "exact_match"], recipe) == size
    assert treadle.plan(recipe)["memory_bytes_by_part"]["reward models"] == 4 * size
    assert {each["scores"]["kind"] for each in helpers.rollouts(treadle.train(recipe).output)} <= {1, 2, 3, 4, 5}


@pytest.mark.exhaustive
def test_two_ranks_get_the_rewards_of_one(rewarding, judge_file, stand_in, jobs, tmp_path):
    changes = {"rl.rewards": f"judge:{judge_file(address=stand_in.address)}", "rl.group_size": 33, "train.steps": 1}
    on_two = jobs[2].train(helpers.recipe("grpo", rewarding, changes | {"output": tmp_path / "two"})).output
    stand_in.questions.clear()
    alone = treadle.train(helpers.recipe("grpo", rewarding, changes)).output
    assert [each["scores"] for each in helpers.rollouts(on_two)] == [each["scores"] for each in helpers.rollouts(alone)]
    assert not stand_in.questions
