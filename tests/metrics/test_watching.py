"""Trackers, and the report in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright
from wandb.proto.wandb_internal_pb2 import Record

import treadle
from tests.support.helpers import arguments, column, write_jsonl
from treadle.metrics.trackers import TensorBoard

SCRIPT = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'>"


def wandb_records(file):
    """Its log is LevelDB's: blocks of 32 KiB, in which a record's pieces each have a header of 7 bytes."""
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_one_run_across_a_resume(pretrain, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    tracked = {"log.to": "wandb", "log.project": "looms", "log.name": "first"}
    pretrain(tracked | {"train.stop_at": 5})
    output = pretrain(tracked).output
    files = sorted(output.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    runs = {(each.run.run_id, each.run.project, each.run.display_name) for each in records if each.HasField("run")}
    assert runs == {((output / "wandb/run-id").read_text(), "looms", "first")}
    items = [item for record in records for item in record.history.item]
    losses = [json.loads(item.value_json) for item in items if "train/loss" in (item.key, *item.nested_key)]
    assert losses == column(output)


def test_a_tracker_that_fails_does_not_stop_training(cli, pretraining, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    tracked = *arguments(pretraining), "log.to=tensorboard"
    code, _, err = cli("pretrain", *tracked, f"log.dir={tmp_path}/file/logs", "train.stop_at=4")
    assert code == 0 and err.count("tensorboard failed") == 1
    monkeypatch.setattr(TensorBoard, "write", lambda *_: 1 / 0)
    code, _, err = cli("pretrain", *tracked)
    assert code == 0 and err.count("tensorboard failed") == 1 and len(column(tmp_path / "run")) == 12


@pytest.mark.exhaustive
def test_the_report_in_a_browser(cli, pretrain, text, tmp_path):
    sources = [{"path": text, "name": SCRIPT}, {"path": text, "name": "plain"}]
    first = pretrain({"log.name": SCRIPT, "data.train": sources, "log.samples": ["<script>ran=1</script>"]}).output
    second = pretrain({"output": tmp_path / "second", "optim.lr": 0.001, "log.samples": 2, "eval.every": 4}).output
    assert cli("report", first, second)[1].strip() == str(first / "comparison.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True).new_page()
        problems = []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        for name, runs in (("report.html", [first]), ("comparison.html", [first, second])):
            page.goto((first / name).as_uri())
            page.wait_for_function("() => document.querySelectorAll('.chart .scatterlayer').length == 5")
            drawn = page.evaluate("() => document.querySelector('.chart').data.map(trace => trace.y)")
            assert drawn == [column(run, split=split) for run in runs for split in ("train", "valid")]
            assert SCRIPT in page.inner_text("h1") and page.inner_text(".sample").startswith("<script>ran=1</script>")
            assert any(SCRIPT in label for label in page.locator(".legendtext").all_text_contents())
            assert page.evaluate("() => window.ran") is None and not problems
        assert page.locator(".sample").count() == 3
        assert "optim.lr\t0.005\t0.001" in page.inner_text("#differences")


@pytest.mark.exhaustive
def test_metrics_and_replies_in_a_browser(finetune, pairs, tmp_path, monkeypatch):
    def right(id):
        return [each % 2 == 0 for each in id]

    monkeypatch.setattr("treadle.data.chat.chat_format.ChatFormat.decode_reply", lambda *_: f"I say {SCRIPT}")
    rows = [{"question": f"{number} {SCRIPT}", "answer": f"Say {SCRIPT}", "id": number} for number in range(4)]
    settings = {"data.valid": write_jsonl(tmp_path / 'a"b.jsonl', rows), "eval.max_tokens": 2, "eval.every": 3}
    output = finetune(settings | {"data.split_by": "position"}, metrics=[right]).output
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((output / "report.html").as_uri())
        page.wait_for_function("() => document.querySelectorAll('.chart .scatterlayer').length == 6")
        drawn = page.evaluate("() => document.querySelector('.chart').data[0]")
        assert (drawn["x"], drawn["y"]) == ([0, 3, 6], [0.5] * 3)
        assert drawn["error_y"]["array"] == column(output, "right_stderr", "valid")
        cells = page.locator(".replies td > div").all_text_contents()
        assert cells == [f"{start} {SCRIPT}" for number in (1, 3, 0, 2) for start in (number, "Say", "I say", "I say")]
        assert page.evaluate("() => window.ran") is None
        chart = page.locator("section", has_text="Loss").first
        toolbar, legend = (chart.locator(part).bounding_box() for part in (".modebar", ".legend"))
        assert toolbar["y"] + toolbar["height"] <= legend["y"]
        ticks = page.locator("section", has_text="Speed").locator(".ytick").all_text_contents()
        assert len(ticks) > 2 and all(tick.replace(",", "").isdecimal() for tick in ticks)


def test_a_report_counts_torn_lines_and_replaces_only_reports(pretrain, tmp_path):
    output = pretrain({"train.stop_at": 3}).output
    with (output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "spl')
    page = treadle.write_report(output).read_text()
    assert "1 lines of metrics.jsonl" in page and "not finished" in page
    for runs, out in ((output, output / "recipe.yaml"), (tmp_path, None)):
        with pytest.raises(treadle.InputError):
            treadle.write_report(runs, out)
