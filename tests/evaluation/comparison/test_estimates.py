"""The statistics of `eval`, against enumeration, SciPy and scikit-learn."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score

from treadle.evaluation.class_scores import LabelScore
from treadle.evaluation.comparison.differences import difference_of
from treadle.evaluation.comparison.estimates import pass_at, t_quantile
from treadle.evaluation.comparison.figures import figure_names, row_figures, summary
from treadle.evaluation.predictions.rows import Sample
from treadle.evaluation.task_metrics import Metric, find_metrics
from treadle.inference.sampler import Reply

MINE = Metric("mine", len, "metric")


def sample(score, text="a", name="mine"):
    return Sample(Reply([1], text, True, text), {name: score})


def scored(table):
    return [row_figures([MINE], [sample(score) for score in row], False) for row in table]


def labelled(expected, table):
    def of(wanted, given):
        score = LabelScore(wanted == given)
        score.labels = str(wanted), str(given)
        return sample(score)

    return [row_figures([MINE], [of(a, b) for b in row], False) for a, row in zip(expected, table, strict=True)]


def difference(rows, baseline):
    return difference_of("b", "a", "mine", rows, baseline)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(rights, data):
    k = data.draw(st.integers(1, len(rights)))
    assert pass_at(k, len(rights), sum(rights)) == pytest.approx(np.mean(list(map(any, combinations(rights, k)))))


def test_standard_errors_are_by_row_and_skipped_samples_are_no_zeros():
    rows = scored([[1, 1, 1], [0, 0, 0], [1, None, 0], [None] * 3])
    found = summary(figure_names(["mine"], 3, rows), rows)
    assert [found["metrics"][f"mine{each}"] for each in ("", "/pass@1", "/pass@2", "/pass@3")] == pytest.approx(
        [0.5, 0.5, 2 / 3, 0.5]
    )
    assert found["standard_errors"]["mine"] == pytest.approx(stats.sem([1, 0, 0.5]))
    assert figure_names(["mine"], 2, scored([[1, 0], [0.5, 1]])) == ["mine", "mine/majority"]


@pytest.mark.parametrize(
    "name, texts, scores, expected",
    [
        ("final_number", ["It is 7.", "7.0", "8", "no", "no", "no"], [1, 1, 0, 0, 0, 0], 1),
        ("final_number", ["7", "8", "The answer is 8"], [1, 0, 0], 0),
        ("final_number", ["7", "8", "9", "10"], [1, 0, 0, 0], 0.25),
        ("json_match", ['{"a": 1, "b": 2}', 'So {"b": 2, "a": 1.0}', "[]"], [1, 1, 0], 1),
        ("exact_match", ["a  b", " a b", "c", "", "", ""], [1, 1, 0, 0, 0, 0], 1),
        pytest.param("math", [r"\frac{1}{2}", "0.5", "3"], [1, 1, 0], 1, marks=pytest.mark.exhaustive),
    ],
)
def test_the_vote_is_on_the_answer_that_the_metric_reads(name, texts, scores, expected):
    samples = [sample(score, text, name) for text, score in zip(texts, scores, strict=True)]
    assert row_figures(find_metrics([name], None, ""), samples, False).values[f"{name}/majority"] == expected


@pytest.mark.parametrize("freedom", [1, 2, 5, 29, 58, 1000, 10**6])
def test_the_quantile_is_scipys(freedom):
    assert t_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-6)


def test_the_interval_is_scipys_on_the_rows_that_both_models_have():
    a, b = np.random.default_rng(0).random((2, 20, 3))
    found = difference(scored([*b, [None] * 3, [1] * 3]), scored([*a, [0] * 3, [None] * 3]))
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(b.mean(1), a.mean(1)).confidence_interval(), 1e-5)
    assert (found.rows, found.better) == (20, sum(b.mean(1) > a.mean(1)))


def test_a_few_rows_that_agree_by_chance_give_no_verdict():
    verdicts = [difference(scored([[1]] * rows), scored([[0]] * rows)).verdict for rows in (1, 5, 6)]
    assert verdicts == ["unclear", "unclear", "better"]
    assert difference(scored([[None]]), scored([[1]])).difference is None


def test_macro_f1_and_its_difference_are_scikit_learns():
    draw = np.random.default_rng(1)
    expected = draw.choice(3, 40, p=[0.6, 0.25, 0.15])
    a, b = (np.where(draw.random(40) < skill, expected, draw.integers(4, size=40)) for skill in (0.3, 0.7))

    def f1(predicted, kept=slice(None)):
        return f1_score(expected[kept], predicted[kept], labels=[0, 1, 2], average="macro", zero_division=0)

    rows_a, rows_b = labelled(expected, a[:, None]), labelled(expected, b[:, None])
    found = summary(["mine"], rows_a)
    assert found["metrics"]["mine"] == pytest.approx(f1(a))
    assert [row.f1 for row in found["classes"]] == pytest.approx(f1_score(expected, a, labels=[0, 1, 2], average=None))
    without = [f1(b, np.arange(40) != row) - f1(a, np.arange(40) != row) for row in range(40)]
    paired = difference(rows_b, rows_a)
    assert (paired.difference, paired.standard_error) == pytest.approx((f1(b) - f1(a), np.sqrt(39 * np.var(without))))
    both = summary(["mine"], labelled(expected, np.column_stack([a, b])))["metrics"]["mine"]
    assert both == pytest.approx(f1_score([*expected] * 2, [*a, *b], labels=[0, 1, 2], average="macro"))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rows, samples", [(10, 8), (10, 1), (20, 4), (100, 1), (50, 4)])
@pytest.mark.parametrize("kind", ["mean", "macro_f1"])
def test_the_interval_of_two_equal_models_covers_zero_95_times_in_100(kind, rows, samples):
    """Each model has its own strengths by row, so an interval that took samples for rows would be too narrow."""
    covered = 0
    for seed in range(200):
        draw = np.random.default_rng(seed)
        ease, expected = draw.random((rows, 1)), draw.integers(3, size=rows)
        right = draw.random((2, rows, samples)) < (ease + draw.random((2, rows, 1))) / 2
        if kind == "mean":
            found = difference(*map(scored, right.astype(float).tolist()))
        else:
            wrong = (expected[:, None] + draw.integers(1, 3, size=right.shape)) % 3
            found = difference(*(labelled(expected, table) for table in np.where(right, expected[:, None], wrong)))
        covered += found.low <= 0 <= found.high
    print(f"{kind}, {rows} rows of {samples}: {covered} of 200")
    assert 181 <= covered <= 198  # about three standard deviations around 190
