"""Takes a tiny model of every architecture through treadle, and writes the table in docs/models.md.

python -m tests.model.architectures.sweep            # all, as `make test-models`
python -m tests.model.architectures.sweep TYPE ...   # only these
"""

import contextlib
import io
import re
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from peft import PeftModel

import treadle
from tests.model.architectures import tiny
from tests.support import helpers
from treadle.errors import first_line
from treadle.files import default_cache
from treadle.model.loading.config import stored_config

PAGE = Path(__file__).parents[3] / "docs/models.md"
HEADING = "## Every architecture"
FAST, OWN, REFUSED, UNBUILT, FAILED = "Fast path", "Own forward pass", "Refused", "Not built", "FAILED"
LEAST_COVERED = 0.9
# The examples differ in length, and are longer than the tiny models' windows and chunks.
ROWS = [[3 + (7 * row + place * place) % 90 for place in range(length)] for row, length in enumerate([19, 7, 12])]
METHODS = {"lora": {"lora.r": 2, "lora.alpha": 2, "optim.lr": 3e-3}, "full": {"lora": None, "optim.lr": 2e-4}}


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


def opened(name, folder):
    model, report = tiny.auto_class(name).from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def loss_of(model):
    """transformers' own forward pass, on one example at a time."""
    total = 0
    for ids in map(torch.tensor, ROWS):
        logits = model.eval()(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None], use_cache=False).logits
        total += torch.nn.functional.cross_entropy(logits[0, :-1].float(), ids[1:], reduction="sum").item()
    return pytest.approx(total / sum(len(row) - 1 for row in ROWS), rel=1e-4)


def train_and_compare(name, base, method, at_start):
    """Each step is on all the rows, so its loss is that of the model that the step before left."""
    data, run = base.with_name("rows.jsonl"), base.with_name(method)
    settings = (
        helpers.QUICK | METHODS[method] | {"model.path": base, "output": run, "data.train": data, "data.valid": data}
    )
    settings |= {"data.seq_len": 24, "data.pack": False, "train.steps": 2, "train.global_batch": len(ROWS)}
    settings |= {"optim.schedule": "constant", "optim.warmup_steps": 0}
    treadle.train(helpers.recipe("finetune", settings | {"train.stop_at": 1}))
    halfway = loss_of(opened(name, treadle.export_model(run, "hf", base.with_name(f"{method}-halfway"))))
    treadle.train(helpers.recipe("finetune", settings))
    assert helpers.column(run) == [at_start, halfway], (method, helpers.column(run), at_start, halfway)
    at_end = helpers.column(run, split="valid")[-1]
    assert at_end != at_start
    if method == "lora":
        assert at_end == loss_of(PeftModel.from_pretrained(opened(name, base), run / "final"))
    whole = treadle.export_model(run, "hf", base.with_name("merged")) if method == "lora" else run / "final"
    assert at_end == loss_of(opened(name, whole))
    before, after = helpers.weights(base), helpers.weights(whole)
    assert all("embed" in key for key in before.keys() - after.keys())  # which a tied model may store as its head
    towers = [key for key in before if re.search(r"(^|\.)(vis|audio_tower)", key) and name in tiny.WITH_IMAGES]
    assert all(before[key].equal(after[key]) for key in towers)


def _refusal_of_the_configuration(name, folder):
    """A kind of model that is refused before any weight is read needs none."""
    with contextlib.suppress(Exception):
        transformers.AutoConfig.for_model(name).save_pretrained(folder)
    try:
        stored_config(str(folder), {}, False)
    except treadle.InputError as error:
        return Outcome(REFUSED, str(error).replace(str(folder), "It")) if "not a causal" in str(error) else None
    return None


def outcome(name, folder):
    try:
        base = tiny.save_tiny(name, folder / "base")
        model = opened(name, base)
    except Exception as error:
        return _refusal_of_the_configuration(name, folder / "bare") or Outcome(UNBUILT, first_line(error))
    try:
        at_start = loss_of(model)
    except Exception as error:  # then treadle must refuse it
        at_start = error
    helpers.write_jsonl(folder / "rows.jsonl", [{"input_ids": row} for row in ROWS])
    with contextlib.redirect_stderr(said := io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        try:
            for method in METHODS:
                train_and_compare(name, base, method, at_start)
        except treadle.InputError as error:
            if isinstance(at_start, Exception) and not re.search("fails on text|not a causal", str(error)):
                return Outcome(UNBUILT, first_line(at_start))
            return Outcome(REFUSED, str(error).replace(str(base), "It"))
        except Exception:
            if isinstance(at_start, Exception):
                return Outcome(UNBUILT, first_line(at_start))
            raise
    slow = re.search(r"one example at a time: (.*)\.", said.getvalue())
    return Outcome(OWN, slow[1]) if slow else Outcome(FAST)


def outcome_or_failure(name, outcome=outcome):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        kernels = default_cache() / "kernels"  # They are slow to compile, so the usual ones are kept.
        kernels.mkdir(parents=True, exist_ok=True)
        patch.setenv("XDG_CACHE_HOME", folder)
        default_cache().mkdir()
        (default_cache() / "kernels").symlink_to(kernels)
        try:
            return outcome(name, Path(folder))
        except Exception:
            return Outcome(FAILED, traceback.format_exc())


def _section(heading):
    """Returns the page before a section, the section, and the page after it."""
    before, found, rest = PAGE.read_text().partition(f"{heading}\n")
    own, mark, after = rest.partition("\n## ")
    return before if found else before + "\n", own, mark + after


def recorded(heading=HEADING):
    rows = re.findall(r"^\| ([^|]+) \| ([^|]*) \| (`.*) \|$", _section(heading)[1], re.MULTILINE)
    return {
        name.strip("`"): Outcome(verdict, reason) for verdict, reason, names in rows[1:] for name in names.split(", ")
    }


def short(reason):
    """Returns a reason without the names and details that would keep it from sharing a row of the table."""
    reason = re.sub(r"^\w+(?= does not say)|^This \S+ model|^It is an? \S+ model, which", "It", reason)
    reason = re.sub(r"^\w+'s(?= own)", "Its", reason)
    reason = re.sub(r"(?i)^treadle can't give pictures to \S+ models: their", "Its", reason)
    reason = re.sub(r"(?i)^treadle can't give pictures to \S+ models, which do", "It does", reason)
    reason = re.sub(r"(?<=fails on text):.*|(?<=fails on a picture):.*| \(.*|\.$", "", reason).replace("|", "/")
    return reason[:1].upper() + reason[1:]


def write_table(heading, outcomes):
    """A type that failed is left out."""
    outcomes, groups = {name: each for name, each in outcomes.items() if each.verdict != FAILED}, {}
    for name, (verdict, reason) in sorted(outcomes.items()):
        groups.setdefault((verdict, "" if verdict == UNBUILT else short(reason)), []).append(f"`{name}`")
    order, verdicts = [FAST, OWN, REFUSED, UNBUILT], [each.verdict for each in outcomes.values()]
    counts = ", ".join(f"{verdict.lower()} {verdicts.count(verdict)}" for verdict in order)
    keys = sorted(groups, key=lambda key: (order.index(key[0]), key[1]))
    rows = [f"| {verdict} | {reason} | {', '.join(groups[verdict, reason])} |" for verdict, reason in keys]
    summary = f"transformers {transformers.__version__} has {len(outcomes)} types: {counts}."
    table = "\n".join([heading, "", summary, "", "| Result | Reason | `model_type` |", "|---|---|---|", *rows, ""])
    before, _, after = _section(heading)
    PAGE.write_text(before + table + after)


def main(names):
    outcomes = recorded() if names else {}
    with ProcessPoolExecutor(2, helpers.processes) as pool:
        for name, result in zip(names or tiny.TYPES, pool.map(outcome_or_failure, names or tiny.TYPES), strict=True):
            print(f"{name}: {result.verdict}. {result.reason}", flush=True)
            outcomes[name] = result
    write_table(HEADING, outcomes)
    failed = [name for name, each in outcomes.items() if each.verdict == FAILED]
    covered = sum(each.verdict not in (UNBUILT, FAILED) for each in outcomes.values()) / len(tiny.TYPES)
    if failed or covered < LEAST_COVERED:
        sys.exit(f"Failed: {', '.join(failed) or 'none'}. Covered: {covered:.0%}.")


if __name__ == "__main__":
    main(sys.argv[1:])
