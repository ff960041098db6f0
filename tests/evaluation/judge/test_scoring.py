import threading

import pytest

import treadle
from tests.evaluation.judge.stand_in import HANG, completion
from tests.support import helpers
from tests.support.servers import serving
from treadle import InputError, Recipe
from treadle.data.store.prompts import Prompt
from treadle.errors import MetricError
from treadle.evaluation.judge import Judge
from treadle.evaluation.judge.verdict_cache import VerdictCache
from treadle.evaluation.task_metrics import MetricScorer, find_metrics
from treadle.inference.sampler import Reply

KEY = "sk-a-very-secret-key"


def rows(*texts):
    return [(Prompt(f"row {text}", [1], "Well?"), Reply([1], text, True, text)) for text in texts]


@pytest.fixture
def recipe(tmp_path):
    return Recipe.from_dict({"data": {"cache": tmp_path / "cache"}, "train": {"device": "cpu", "precision": "fp32"}})


@pytest.fixture
def judge(judge_file, stand_in, recipe):
    return lambda **keys: Judge(judge_file(**{"address": stand_in.address} | keys), recipe)


def test_429s_and_time_outs_are_retried_and_nonsense_is_counted_and_left_out(judge_file, stand_in, recipe):
    answers = {"busy": [429, 429, "5"], "slow": [HANG, "2"], "odd": ["Bananas"], "high": ["9"], "broken": [500] * 9}
    answers |= {"cut": [completion("4", "length")], "html": [b"<html>"], "long": [400], "Hello.": ["3"] * 99}
    stand_in.behave = lambda reply, tries: answers[reply][min(tries, len(answers[reply])) - 1]
    name = f"judge:{judge_file(address=stand_in.address, seconds=2, retries=3)}"

    def verdict():
        scorer = MetricScorer(find_metrics([name], None, "--metric", recipe=recipe))
        return scorer.summed(scorer.scored(rows(*list(answers)[:-1])), lambda *_: None)

    first = verdict()
    assert first.scores["kind"] == [5, 2, *[None] * 6]
    assert (first.fields()["kind"], first.fields()["kind_unreadable"]) == (3.5, 6)
    stand_in.questions.clear()
    assert verdict() == first and set(stand_in.replies) == {"broken", "html", "long"}  # Failures are not cached.


def test_requests_overlap_up_to_their_bound_and_equal_replies_are_judged_once(judge, stand_in):
    (own := judge(concurrency=3)).prepare()
    together, inside, seen = threading.Barrier(3, timeout=30), [], []

    def behave(reply, tries):
        inside.append(reply)
        together.wait()
        seen.append(len(inside))
        together.wait()
        inside.remove(reply)
        return reply

    stand_in.behave = behave
    assert own.score(rows("1", "2", "3", "4", "5", "1", "2.0")) == [1, 2, 3, 4, 5, 1, 2]
    assert seen == [3] * 6


def test_the_cache_is_private_holds_no_text_and_is_keyed_by_what_decides_a_verdict(judge, stand_in, tmp_path):
    def requests(**keys):
        stand_in.questions.clear()
        assert judge(**keys).score(rows("my private reply")) == [3]
        return len(stand_in.replies)

    assert requests() == 1 and requests(concurrency=2, retries=1) == 0 and not stand_in.questions
    changes = {"rubric": "Be brief.", "model": "wiser", "scale": [1, 4], "temperature": 1, "max_tokens": 9}
    assert [requests(**{key: value}) for key, value in changes.items()] == [1] * len(changes)
    assert all(folder.stat().st_mode & 0o77 == 0 for folder in (tmp_path / "cache" / "verdicts").iterdir())
    assert not any(b"private" in content for content in helpers.snapshot(tmp_path / "cache").values())


def _keep_all(cache, verdict, results):
    own = VerdictCache(cache, "judge")
    results.put([own.keep(str(number), verdict) for number in range(20)])


@pytest.mark.exhaustive
def test_processes_that_share_the_cache_agree_on_every_verdict(tmp_path):
    results = helpers.processes.Queue()
    ranks = [helpers.processes.Process(target=_keep_all, args=(tmp_path, name, results)) for name in "12"]
    for rank in ranks:
        rank.start()
    assert results.get(timeout=120) == results.get(timeout=120)
    for rank in ranks:
        rank.join()


def test_only_the_named_key_is_sent_and_nothing_else_of_the_environment(judge, stand_in, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: ambient\nauthorization: Bearer ambient")
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    judge().score(rows("a"))
    judge(key_variable="MY_KEY").score(rows("b"))
    assert [each["Authorization"] for each in stand_in.headers] == ["Bearer none"] * 2 + [f"Bearer {KEY}"] * 2
    assert not any("ambient" in str(each) for each in stand_in.headers)
    with pytest.raises(InputError, match="is not set"):
        judge(key_variable="NO_SUCH_KEY").prepare()


@pytest.mark.parametrize(
    ("answer", "message"),
    [(401, "key was refused"), (404, "model's name"), (429, "429"), (307, "307"), (b"{}", "no chat completion")],
)
def test_a_lasting_failure_stops_the_judge_without_the_key_and_is_not_cached(
    answer, message, judge, stand_in, monkeypatch
):
    monkeypatch.setenv("MY_KEY", KEY)
    keys = {"key_variable": "MY_KEY", "retries": 1}
    stand_in.behave = lambda reply, tries: answer
    with pytest.raises(InputError, match=message) as at_start:
        judge(**keys).prepare()
    assert len(stand_in.questions) == 1 + (answer == 429)
    stand_in.behave = lambda reply, tries: "3"
    (own := judge(**keys)).prepare()
    stand_in.behave = lambda reply, tries: answer
    with pytest.raises(MetricError, match=message) as later:
        own.score(rows("a"))
    assert KEY not in f"{at_start.value} {later.value}"
    stand_in.behave = lambda reply, tries: "4"
    assert own.score(rows("a")) == [4]


@pytest.mark.parametrize(("of_trial", "count"), [("Bananas", 2), ("3", 32)])
def test_a_judge_that_can_read_nothing_stops_and_is_asked_again_once_mended(of_trial, count, judge, stand_in):
    stand_in.behave = lambda reply, tries: of_trial if reply == "Hello." else "Bananas"
    with pytest.raises(MetricError, match="For row 0, it answered 'Bananas'"):
        judge().score(some := rows(*map(str, range(count))))
    stand_in.behave = lambda reply, tries: "2"
    assert judge().score(some) == [2] * count


def test_treadle_serve_gives_the_verdicts_of_the_same_model_run_locally(judge_file, judge_model, recipe, monkeypatch):
    some = rows(*(f"{word} " * 20 + "<|im_end|>" for word in helpers.WORDS[:6]))
    keys = {"scale": [0, 100], "max_tokens": 200, "temperature": 0}
    local = Judge(judge_file(model=judge_model.name, **keys).rename(judge_model.parent / "kind.yaml"), recipe)
    expected = local.score(some)
    assert None not in expected and len(set(expected)) > 1
    assert local.score(rows("loom " * 2000)) == [None]  # It fills the context.
    with serving(judge_model, name="wise", api_key=KEY) as url:
        keys |= {"address": f"{url}/v1", "key_variable": "MY_KEY"}
        monkeypatch.setenv("MY_KEY", KEY)
        assert Judge(judge_file(**keys), recipe).score(some) == expected
        with pytest.raises(InputError, match="no model named 'wiser'"):
            Judge(judge_file(**keys, model="wiser"), recipe).prepare()
        monkeypatch.setenv("MY_KEY", "wrong")
        with pytest.raises(InputError, match="key was refused"):
            Judge(judge_file(**keys), recipe).prepare()


def test_eval_scores_with_a_judge_and_calls_it_model_labelled(cli, judge_file, stand_in, tiny_model, tmp_path):
    data = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"question": word} for word in helpers.WORDS[:3]])
    metric = f"judge:{judge_file(address=stand_in.address)}"
    code, out, _ = cli("eval", tiny_model(), "--data", data, "--metric", metric, "--max-tokens", 3)
    assert code == 0 and "3.0000" in out and "model-labelled" in out
    with pytest.raises(InputError, match="line 1: kind has nothing to compare with"):
        treadle.evaluate(tiny_model(), data, metrics=f"judge:{judge_file(address=stand_in.address, reference=True)}")
