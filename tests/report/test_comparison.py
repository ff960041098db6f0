import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats
from sklearn.metrics import f1_score

import treadle
from tests.support import helpers
from tests.support.helpers import write_jsonl
from treadle.report import comparison as page_module

FP32 = ["train.precision=fp32", "train.device=cpu"]
MARKUP = '</div><img src=x onerror="document.title=1"><script>document.title=1</script>'


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_the_figures_follow_from_the_scores_by_row(cli, tiny_model, pairs, tmp_path):
    rows = [pair | {"answer": "ab"[number % 3 == 0]} for number, pair in enumerate(pairs[:12])]
    data, out = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "scores.jsonl"
    data.chmod(0o600)
    (twin := tmp_path / "lr=1").symlink_to(tiny_model())
    options = "--data", data, "--metric", "exact_match", "--metric", "macro_f1", "--samples", 4, "--choices", "a,b"
    code, printed, err = cli("eval", tiny_model(), FP32[0], tiny_model("qwen2"), twin, *options, "--out", out, "--json")
    assert code == 0, err
    found, stored = json.loads(printed), read(out)
    replies = np.array([[each["prediction"].strip() for each in row["prediction_samples"]] for row in stored])
    expected = np.array([row["answer"] for row in rows])[:, None]
    right = (replies := replies.reshape(3, 12, 4)) == expected
    first, differences = found["models"][0], {(each["model"], each["metric"]): each for each in found["differences"]}
    assert first["metrics"]["exact_match/pass@4"] == pytest.approx(right[0].any(1).mean())
    assert first["metrics"]["exact_match/majority"] == pytest.approx((np.sign(right[0].sum(1) - 2).mean() + 1) / 2)
    assert first["standard_errors"]["exact_match"] == pytest.approx(stats.sem(right[0].mean(1)))
    assert first["metrics"]["macro_f1"] == pytest.approx(
        f1_score(expected.repeat(4), replies[0].ravel(), average="macro")
    )
    gain = differences[str(tiny_model("qwen2")), "exact_match"]
    interval = stats.ttest_rel(right[1].mean(1), right[0].mean(1)).confidence_interval()
    assert (gain["low"], gain["high"]) == pytest.approx(interval, abs=1e-5)
    assert (replies[2] == replies[0]).all() and differences[str(twin), "macro_f1"]["difference"] == 0
    assert not (out.stat().st_mode | out.with_suffix(".html").stat().st_mode) & 0o077
    alone = cli("eval", tiny_model(), *options, *FP32)[1]
    assert f"{first['metrics']['exact_match/pass@2']:.4f} ±" in alone and "precision" in alone


def test_bad_options_are_refused_before_any_weights_load(cli, tiny_model, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.inference.saved.Saved.load", lambda *_: pytest.fail("weights were loaded"))
    (mine := tmp_path / "mine.html").write_text("mine")
    metric, other = ("--metric", "contains"), tiny_model("qwen2")
    for words, message in [
        ((other,), "Add --metric"),
        (("--samples", 2), "Add --metric"),
        ((*metric, "--seed", 1), "no effect on greedy"),
        ((*metric, "--out", tmp_path / "new.html"), "with several models"),
        ((*metric, "--out", chats, "--overwrite"), "is an input"),
        ((other, *metric, "--out", tmp_path / "mine.jsonl"), "mine.html exists"),
        ((tmp_path, *metric), str(tmp_path)),
    ]:
        code, _, err = cli("eval", tiny_model(), *words, "--data", chats)
        assert code == 2 and message in err, err
    assert helpers.snapshot(tmp_path) == {mine: b"mine"}
    assert "--weights takes numbers" in cli("export", other, other, "--weights", "a,b", "--out", tmp_path / "x")[2]


@pytest.mark.exhaustive
def test_trained_rows_leave_the_pair(cli, tiny_model, finetune, pairs, tmp_path):
    run = finetune({"data.split": [100, 0, 0], "train.steps": 1}).output
    rows = [*pairs[:3], *({"question": f"new {number}", "answer": "a"} for number in range(2))]
    command = "eval", tiny_model(), run, "--metric", "contains", "--max-tokens", 2, "--data"
    printed = cli(*command, write_jsonl(tmp_path / "rows.jsonl", rows))[1]
    assert "leave out 3 rows" in printed and printed.split("verdict\n")[1].split()[6] == "2"
    assert "These are training scores" in cli(*command, write_jsonl(tmp_path / "seen.jsonl", rows[:3]))[1]


@pytest.mark.exhaustive
def test_the_page_shows_replies_as_text_in_a_browser(tiny_model, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MOST_CELLS", 6)
    rows = [{"question": f"<b>{pair['question']}", "note": MARKUP} for pair in pairs[:8]]
    scores = iter([[0] * 8, [0, 1, 2, 3, 4, 0, 0, None]])
    data, models = write_jsonl(tmp_path / "rows.jsonl", rows), [tiny_model(), tiny_model("qwen2")]
    found = treadle.compare(
        models, data, FP32, metrics=lambda note: next(scores), choices=[MARKUP], out=tmp_path / "page.html"
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(found.report.as_uri())
        assert [text.strip() for text in page.locator(".reply").all_text_contents()] == [MARKUP] * 6
        assert page.locator(".prompt").all_text_contents() == [rows[number]["question"] for number in (4, 3, 2)]
        assert page.locator("img, script, .prompt b").count() == 0 and page.title() != "1"
        assert "differ on 4 of 8 rows. These 3 differ most." in page.inner_text("#count")
        assert f"{10 / 7:+.4f}" in page.inner_text("#differences")
        left, right = (page.locator(".reply").nth(number).bounding_box() for number in (0, 1))
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
