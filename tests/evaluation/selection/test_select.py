import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from tests.support import helpers
from tests.support.helpers import write_jsonl

RELEASED = Path(__file__).parents[2] / "released/cfd0416"


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def row(question, *samples):
    """Each sample is a text, a score, and optionally whether it ended."""
    listed = [
        {"prediction": text, "prediction_ended": all(ended), "prediction_scores": {"right": score}}
        for text, score, *ended in samples
    ]
    prompt = {"prompt": [{"role": "user", "content": question}]}
    return {"question": question, "answer": "the reference", "prediction_samples": listed, "prediction_prompt": prompt}


ROWS = [
    row("mixed", ("no", 0), ("cut", 1, False), ("yes", 1), ("yes ", 1), ("also", 1), ("skipped", None), (" ", 1)),
    row("all wrong", ("a", 0), ("b", 0)),
    row("all right", ("c", 1), ("d", 1)),
    row("mixed", ("yes", 1)),
]


def selected(folder, rows, **options):
    source = write_jsonl(folder / "samples.jsonl", rows)
    selection = treadle.select(source, folder / "out.jsonl", overwrite=True, **options)
    return [tuple(turns[-1]["content"] for turns in each.values()) for each in read(selection.out)], selection


def test_the_best_are_right_and_pairs_differ(tmp_path):
    kept, selection = selected(tmp_path, ROWS, best=True)
    assert kept == [("mixed", "yes"), ("all right", "c")]
    reasons = {"cut_short": 1, "empty": 1, "unscored": 1, "duplicate": 2, "tied": 2, "passed_over": 3}
    assert {name: count for name, count in selection.dropped.items() if count} == reasons
    assert selected(tmp_path, ROWS, pairs=True)[0] == [("mixed", "yes", "no")]
    assert [text for _, text in selected(tmp_path, ROWS, best=True, per_prompt=9)[0]] == ["yes", "also", "c", "d"]
    assert ("all wrong", "a") in selected(tmp_path, ROWS, best=True, min_score=0)[0]


def test_graded_scores_and_their_threshold(tmp_path):
    rows = [row("low", ("a", 2), ("b", 1)), row("high", ("c", 3), ("d", 5)), row("tie", ("e", 0.1 + 0.2), ("f", 0.3))]
    assert selected(tmp_path, rows, best=True)[0] == [("low", "a"), ("high", "d")]
    kept, selection = selected(tmp_path, rows, pairs=True, min_score=4)
    assert kept == [("high", "d", "c")] and selection.dropped["too_low"] == 4


SAMPLES = st.tuples(st.sampled_from("abcde"), st.booleans())


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("pqr"), st.lists(SAMPLES, min_size=1, max_size=5)), max_size=6))
def test_every_sample_is_accounted_for_and_each_pair_is_its_prompts_widest(tmp_path_factory, table):
    score, table = dict(zip("abcde", [0, 0, 1, 2, 2], strict=True)), [*table, ("z", [("a", True), ("d", True)])]
    rows = [row(question, *((text, score[text], ended) for text, ended in samples)) for question, samples in table]
    kept, selection = selected(tmp_path_factory.mktemp("select"), rows, pairs=True)
    assert selection.kept + sum(selection.dropped.values()) == selection.samples == sum(len(each) for _, each in table)
    ended = {q: [score[t] for other, each in table for t, is_whole in each if is_whole and other == q] for q in "pqrz"}
    expected = [(q, max(scores), min(scores)) for q, scores in ended.items() if len(set(scores)) > 1]
    assert sorted((q, score[chosen], score[rejected]) for q, chosen, rejected in kept) == expected


def test_bad_input_is_refused_and_nothing_is_lost(cli, tmp_path):
    source, mine = write_jsonl(tmp_path / "s.jsonl", ROWS), write_jsonl(tmp_path / "mine.jsonl", [{"a": 1}])
    two = json.loads(json.dumps(ROWS).replace('{"right"', '{"brief": 1, "right"'))
    files = {"two": two, "wrong": ROWS[1:2], "empty": [], "text": [row("q", ("a", "high"))]}
    files["newer"] = [ROWS[0] | {"prediction_format_version": 5}]
    files = {name: write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    before, new = helpers.snapshot(tmp_path), ("--best", "--out", tmp_path / "new.jsonl")
    for words, message in [
        ((source, "--out", mine), "either --best"),
        ((source, "--best", "--out", mine), "add --overwrite"),
        ((source, "--best", "--out", source, "--overwrite"), "is an input"),
        ((files["wrong"], "--best", "--out", mine, "--overwrite"), "Nothing is left of the 2 samples"),
        ((files["two"], *new), "several scores (brief, right)"),
        ((source, *new, "--metric", "brief"), "no score brief"),
        ((files["empty"], *new), "is empty"),
        ((files["text"], *new), "line 1: right is 'high'"),
        ((files["newer"], *new), "Upgrade treadle"),
        ((mine, *new), "line 1: the row has no scored samples"),
        ((tmp_path, *new), "holds no rollouts"),
        ((source, *new, "--data", mine), "--data is for rollouts"),
        ((RELEASED / "rl", *new), "27 cut short"),
    ]:
        code, _, err = cli("select", *words)
        assert code == 2 and message in err, err
    assert helpers.snapshot(tmp_path) == before
    assert json.loads(cli("select", files["two"], *new, "--metric", "mine.py:right", "--json")[1])["rows"] == 2


def test_it_needs_no_torch_keeps_data_private_and_names_a_judge(tmp_path):
    source = write_jsonl(tmp_path / "s.jsonl", [each | {"prediction_model_labelled": ["right"]} for each in ROWS])
    source.chmod(0o600)
    code = (
        "import sys; from treadle.cli import main\ntry: main('select s.jsonl --best --out o.jsonl'.split())\n"
        "except SystemExit as exit: assert not exit.code and 'torch' not in sys.modules"
    )
    said = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "Kept 2 replies for 2 prompts, from 12 samples, by right (model-labelled)" in said
    assert "model-labelled" in read(out := tmp_path / "o.jsonl")[0]["selected_by"] and not out.stat().st_mode & 0o077


def mark_as_ended(run):
    for file in (run / "rollouts").iterdir():
        write_jsonl(file, [each | {"ended": True} for each in read(file)])


def test_a_released_runs_prompts_are_recovered_from_its_unchanged_data(cli, tmp_path):
    run, data = shutil.copytree(RELEASED / "rl", tmp_path / "rl"), tmp_path / "moved.jsonl"
    mark_as_ended(run)
    command = "select", run / "rollouts", "--pairs", "--out", tmp_path / "pairs.jsonl"
    assert "Name it with --data" in cli(*command)[2]
    data.write_text((RELEASED / "prompts.jsonl").read_text().replace('"under"}', '"under", "system": "red"}'))
    assert "is not what it trained on" in cli(*command, "--data", data)[2]
    shutil.copy(RELEASED / "prompts.jsonl", data)
    assert cli(*command, "--data", data)[::2] == (0, "")
    pair = read(tmp_path / "pairs.jsonl")[0]
    assert pair["prompt"] == [{"role": "system", "content": "a loom"}, {"role": "user", "content": "under"}]
    assert pair["rejected"][0]["content"] == helpers.rollouts(run)[0]["reply"]


@pytest.mark.exhaustive
def test_new_rollouts_need_nothing_but_themselves(finetuning, tmp_path):
    def odd(completion_ids):
        return [sum(token % 2 for token in ids) for ids in completion_ids]

    turns = [{"role": role, "content": "red"} for role in ("user", "assistant", "user")]
    rows = [{"prompt": [*turns[:2], {"role": "user", "content": word}]} for word in helpers.WORDS]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    changes = {"data.train": str(data), "data.system": "a loom", "data.split": [100, 0, 0], "train.steps": 1}
    recipe = helpers.recipe("grpo", finetuning, changes | {"rl.group_size": 4, "rl.max_tokens": 4})
    mark_as_ended(run := Path(treadle.train(recipe, rewards=[odd]).output))
    data.unlink()
    kept = read(treadle.select(run, tmp_path / "best.jsonl", best=True).out)
    assert kept and all(each["prompt"][:3] == [{"role": "system", "content": "a loom"}, *turns[:2]] for each in kept)
