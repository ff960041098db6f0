import math
import pickle
import random
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

import treadle
from tests.support import helpers
from treadle.data.store.prompts import Prompt
from treadle.evaluation.class_scores import class_table, macro_f1, written_labels
from treadle.evaluation.held_out import as_units
from treadle.evaluation.task_metrics import MetricScorer, find_metrics
from treadle.inference.sampler import Reply
from treadle.training.hooks.best_model import Validation, is_clearly_worse

LABEL_SETS = st.sets(st.sampled_from("abcde"))


def answered(reference, text):
    return Prompt("row", [1], "question", reference), Reply([1], text, True, text)


def scored(expected, written, metric="macro_f1"):
    scorer = MetricScorer(find_metrics([metric], None, "--metric"))
    return scorer.summed(scorer.scored(map(answered, expected, written)), lambda *_: None)


def by_scikit_learn(expected, written):
    return f1_score(expected, written, labels=sorted(set(expected)), average="macro", zero_division=0)


@settings(max_examples=40)
@given(st.lists(st.tuples(LABEL_SETS, LABEL_SETS), max_size=20))
def test_the_table_of_classes_is_scikit_learns(rows):
    expected, predicted = zip(({"a"}, {"b"}), *rows, strict=True)
    coder = MultiLabelBinarizer().fit(expected + predicted)
    theirs = precision_recall_fscore_support(coder.transform(expected), coder.transform(predicted), zero_division=0)
    names, *figures = zip(*class_table(expected, predicted), strict=True)
    assert list(names) == list(coder.classes_)
    np.testing.assert_allclose(figures, theirs)
    assert macro_f1(expected, predicted) == pytest.approx(theirs[2].mean())


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["a", "b", "c", "no idea", ""])), min_size=1))
def test_a_written_label_that_is_no_class_lowers_recall_and_adds_no_class(rows):
    expected, written = zip(*rows, strict=True)
    scores = pickle.loads(pickle.dumps(scored(expected, written)))  # as it goes from rank to rank
    assert scores.means["macro_f1"] == pytest.approx(by_scikit_learn(expected, written))
    assert statistics.fmean(scores.by_row["macro_f1"]) == pytest.approx(scores.means["macro_f1"])
    assert [row.name for row in scores.classes] == sorted(set(expected))
    assert scores.scores["macro_f1"] == [float(a == b) for a, b in rows]
    assert scores.labels == [(a, b if b in expected else None) for a, b in rows]


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (" Not  Spam.\n", "not spam"),
        ('"spam".', "spam"),
        ("**Spam**", "spam"),
        ("C++", "c++"),
        ("A*", "a*"),
        ("", None),
    ],
)
def test_a_label_is_read_without_its_case_and_decoration(text, label):
    assert written_labels(*answered("Spam", text)) == ("spam", label)


def test_the_standard_error_is_the_spread_of_macro_f1_over_fresh_samples():
    def sample(draw):
        expected = draw.choices("abc", [6, 3, 1], k=300)
        return expected, [each if draw.random() < 0.7 else draw.choice("abcx") for each in expected]

    draw = random.Random(0)
    spread = statistics.stdev(by_scikit_learn(*sample(draw)) for _ in range(150))
    scores = scored(*sample(draw))
    assert scores.standard_errors == scores.standard_errors
    assert scores.standard_errors["macro_f1"] == pytest.approx(spread, rel=0.25)
    assert statistics.stdev(scores.by_row["macro_f1"]) / math.sqrt(300) == pytest.approx(spread, rel=0.25)


def test_weights_that_lose_a_rare_class_are_clearly_worse_although_more_accurate():
    expected = ["common"] * 360 + ["rare"] * 40
    best, last = scored(expected, ["common"] * 315 + ["rare"] * 85), scored(expected, ["common"] * 400)
    assert sum(last.scores["macro_f1"]) > sum(best.scores["macro_f1"])
    best, last = (Validation(each.fields(), {"macro_f1": as_units(each.by_row["macro_f1"])}) for each in (best, last))
    assert is_clearly_worse(last, best, "macro_f1", 2, True)


def test_macro_f1_is_no_reward_but_a_users_function_may_have_its_name():
    with pytest.raises(treadle.InputError, match="scores a whole set of rows"):
        find_metrics(["Macro_F1"], None, "rl.rewards", "reward")

    def macro_f1(completions):
        return [0.25] * len(completions)

    assert scored("ab", "ab", macro_f1).means == {"macro_f1": 0.25}


def test_validation_logs_the_macro_f1_of_its_replies_and_chooses_best_by_it(finetune, tmp_path):
    from treadle.checkpoint.reply_files import read_replies
    from treadle.report.best_scores import BestScores

    rows = [{"question": f"loom {number}", "answer": "red" if number % 4 else "wool"} for number in range(60)]
    changes = {"data.train": helpers.write_jsonl(tmp_path / "labels.jsonl", rows), "data.split": [70, 30, 0]}
    changes |= {"eval.metrics": "macro_f1", "eval.max_tokens": 4, "lora": None, "optim.lr": 0.02, "train.steps": 12}
    output = finetune(changes).output
    (*_, line), replies = helpers.metrics(output, "valid"), read_replies(output / "replies" / "valid-00000012.json")
    expected = by_scikit_learn([row["reference"] for row in replies], [row["reply"].strip() for row in replies])
    assert line["macro_f1"] == pytest.approx(expected)
    assert expected != pytest.approx(statistics.fmean(row["scores"]["macro_f1"] for row in replies))
    units = BestScores.read(output / "best").units["macro_f1"]
    assert statistics.fmean(value for value, _ in units) == pytest.approx(expected)
