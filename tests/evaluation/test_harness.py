"""lm-evaluation-harness through treadle's adapter, beside its own `hf` model on an export."""

import json

import pytest
import yaml

import treadle
from tests.data.templates import chat, tokenizer_for
from tests.support import helpers
from tests.support.parrot import save_parrot

TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "num_fewshot": 1,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "brier_score"}],
    },
    "reply": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answer}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    "text": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{long}}",
        "metric_list": [{"metric": "bits_per_byte"}, {"metric": "word_perplexity"}],
    },
}


def write_tasks(folder, rows, tasks=TASKS):
    folder.mkdir()
    source = {"data_files": {"test": str(helpers.write_jsonl(folder / "rows.jsonl", rows))}, "cache_dir": str(folder)}
    for name, task in tasks.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | task))
    return folder


@pytest.mark.exhaustive
@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_an_adapters_checkpoint_scores_as_its_export(chat, cli, finetune, pairs, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    output = finetune({"optim.lr": 0.02}).output
    export = treadle.export_model(output, "hf", tmp_path / "export")
    greedy = treadle.load(output, ["train.precision=fp32"], raw=not chat).generate(
        [p["question"] for p in pairs[:8]], max_tokens=8, stop="e"
    )
    rows = [
        pair
        | {"choices": ["red", "wool", "seven shuttles"], "gold": number % 3, "long": pair["answer"] * (1 + 9 * number)}
        | ({"answer": reply} if number % 2 and reply else {})
        for number, (pair, reply) in enumerate(zip(pairs, greedy, strict=False))
    ]
    folder = write_tasks(tmp_path / "tasks", rows)
    command = "eval", output / "checkpoints/step-00000006", "--tasks", ",".join(TASKS), "--include-path", folder
    code, out, err = cli(*command, "train.precision=fp32", "--json", *["--chat"] * chat)
    assert code == 0, err
    theirs = HFLM(str(export), dtype="float32", device="cpu")
    manager = TaskManager(include_path=folder, include_defaults=False)
    expected = simple_evaluate(
        theirs, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, apply_chat_template=chat
    )
    ours = json.loads(out)["tasks"]
    for name, task in TASKS.items():
        for key in (f"{metric['metric']},none" for metric in task["metric_list"]):
            assert ours[name][key] == pytest.approx(expected["results"][name][key], rel=1e-4), (name, key)
    assert 0 < ours["reply"]["exact_match,none"] < 1


def test_what_the_sampler_lacks_is_refused(cli, tiny_model, pairs, tmp_path):
    tasks = {"beams": TASKS["reply"] | {"generation_kwargs": {"until": ["e"], "num_beams": 4, "max_gen_toks": 4}}}
    code, _, err = cli(
        "eval", tiny_model(), "--tasks", "beams", "--include-path", write_tasks(tmp_path / "tasks", pairs, tasks)
    )
    assert code == 2 and "num_beams=4" in err


def test_a_task_judges_the_answer_and_not_the_reasoning(tmp_path):
    says = "Maybe seven.\n</think>\n\n9<|im_end|>"  # the task stops at an "e", which only the reasoning has
    model = save_parrot(tmp_path / "parrot", tokenizer_for("qwen3_5_think"), chat("How many?"), says)
    task = TASKS["reply"] | {"generation_kwargs": {"until": ["e"], "max_gen_toks": 30}}
    tasks = write_tasks(tmp_path / "tasks", [{"question": "How many?", "answer": "9"}], {"reply": task})
    scores = treadle.evaluate_tasks(model, ["reply"], include_path=tasks, chat=True)["reply"]
    assert [value for name, value in scores.items() if name.partition(",")[0] == "exact_match"] == [1]
