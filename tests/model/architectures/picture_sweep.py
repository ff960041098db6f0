"""Trains a tiny model of every architecture with a vision tower on pictures, and writes their table in docs/models.md.

python -m tests.model.architectures.picture_sweep                        # all, as `make test-pictures`
python -m tests.model.architectures.picture_sweep TYPE ...               # only these
python -m tests.model.architectures.picture_sweep --torchvision PYTHON   # with a Python for the types that need that
"""

import argparse
import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers.utils import is_torchvision_available

import treadle
from tests.model.architectures import sweep, tiny, tiny_seeing
from tests.model.architectures.sweep import FAILED, FAST, OWN, REFUSED, UNBUILT, Outcome
from tests.support import helpers, seeing
from tests.support.seeing import asking, saying
from treadle.errors import first_line
from treadle.model.self_check import fast_path, with_pictures
from treadle.pictures.processor import has_vision_tower

HEADING = "## Every architecture with a vision tower"
NEEDS = {"timm": "It needs timm and torchvision", "torchvision": "It needs torchvision"}
ONE_PICTURE = "It takes one picture in a chat"
SIZES = {"wide.png": (150, 64), "other.png": (150, 64), "tall.png": (70, 130)}
CHATS = [
    [asking("the loom", "wide.png"), saying("red wool")],
    [asking("the loom", "other.png"), saying("red wool")],  # Only its picture differs from the first's.
    [asking("a thread"), saying("weaves")],
    [asking("wool", "tall.png"), saying("seven shuttles")],
    [asking("wool and", "tall.png", "wide.png"), saying("under the loom")],
]
METHODS = {"lora": sweep.METHODS["lora"], "full": sweep.METHODS["full"] | {"model.train_vision": "all"}}
REPLY_TOKENS = 4


@torch.no_grad()
def loss_of(model, processor, chats, folder):
    """transformers' own processor and forward pass, on one chat at a time."""
    return -torch.cat([seeing.plain_reply_logprobs(model.eval(), processor, c, folder) for c in chats]).mean().item()


def train_and_compare(name, base, processor, method, chats):
    """The one step is on all the rows, so its loss is the base model's."""
    folder, run = base.parent, base.with_name(method)
    data = helpers.write_jsonl(folder / "rows.jsonl", [{"messages": chat} for chat in chats])
    settings = {"model.path": base, "output": run, "data.train": data, "data.valid": data, "data.seq_len": 4096}
    settings |= {"data.pack": False, "train.steps": 1, "train.global_batch": len(chats)}
    settings |= {"optim.schedule": "constant", "optim.warmup_steps": 0}
    treadle.train(helpers.recipe("finetune", helpers.QUICK | METHODS[method] | settings))
    model = sweep.opened(name, base)
    expected = [loss_of(model, processor, chats, folder)]
    model = PeftModel.from_pretrained(model, run / "final") if method == "lora" else sweep.opened(name, run / "final")
    expected.append(loss_of(model, processor, chats, folder))
    losses = [*helpers.column(run), helpers.column(run, split="valid")[-1]]
    assert losses == pytest.approx(expected, abs=1e-4), (method, losses, expected)
    assert abs(losses[1] - losses[0]) > 1e-3


@torch.no_grad()
def generate_and_compare(name, base, processor, chats):
    """Each greedy token must have the log-probability that a whole forward pass of transformers gives it."""
    ours, plain = treadle.load(base, ["train.precision=fp32"]), sweep.opened(name, base)
    for question, _ in (chats[0], chats[-1]):
        parts = [each | {"image": str(base.with_name(each["image"]))} for each in question["content"][:-1]]
        prompt = [question | {"content": [*parts, question["content"][-1]]}]
        ids, pictures = ours.tokenised(prompt)
        ours.engine.submit(treadle.TokenRequest(ids, REPLY_TOKENS, pictures=pictures))
        tokens = []
        while not ours.engine.is_idle:
            tokens += [token for delta in ours.engine.step() for token in delta.tokens]
        inputs = seeing.plain_inputs(processor, prompt, ask_for_reply=True)
        assert list(ids) == inputs["input_ids"][0].tolist()
        options = {"max_new_tokens": len(tokens), "do_sample": False, "eos_token_id": -1}
        output = plain.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        expected = torch.cat(output.logits).log_softmax(-1).max(-1)
        assert [token.id for token in tokens] == expected.indices.tolist()
        assert [token.logprob for token in tokens] == pytest.approx(expected.values.tolist(), abs=2e-4)


def _built(name, base):
    """Returns the processor, once the model is known to run in transformers and to heed its pictures."""
    for seed, (file, size) in enumerate(SIZES.items()):
        seeing.picture(seed, size).save(base.with_name(file))
    processor, model = tiny_seeing.save(name, base), sweep.opened(name, base)
    with torch.no_grad():
        one, other = (seeing.plain_reply_logprobs(model, processor, chat, base.parent) for chat in CHATS[:2])
    assert (one - other).abs().max() > 1e-3, "its pictures hardly change its loss"
    return processor


@contextlib.contextmanager
def _checked_once():
    """Each run of one model would repeat the self-checks, which take most of its time."""

    def once(check):
        results = []

        def remembered(*arguments):
            results[:] = results or [check(*arguments)]
            return results[0]

        return remembered

    with pytest.MonkeyPatch.context() as patch:
        for module in (fast_path, with_pictures):
            patch.setattr(module, "unsupported_reason", once(module.unsupported_reason))
        yield


def outcome(name, folder):
    if (on_text := sweep.recorded().get(name, Outcome(UNBUILT))).verdict == REFUSED:
        return on_text
    if not hasattr(config := tiny_seeing.published_config(name), "image_token_id"):
        assert not has_vision_tower(config)
        return Outcome(REFUSED, "It has no token that stands for a picture")
    try:
        processor = _built(name, base := folder / "base")
    except Exception as error:
        lacked = (need for library, need in NEEDS.items() if f"requires the {library} " in str(error).lower())
        return Outcome(UNBUILT, next(lacked, first_line(error)))
    chats, notes = CHATS, []
    with contextlib.redirect_stderr(said := io.StringIO()), contextlib.redirect_stdout(io.StringIO()), _checked_once():
        try:
            try:
                train_and_compare(name, base, processor, "lora", chats)
            except treadle.InputError as error:
                if "one picture in a chat" not in str(error):
                    raise
                chats, notes = CHATS[:-1], [ONE_PICTURE]
                train_and_compare(name, base, processor, "lora", chats)
        except treadle.InputError as error:
            return Outcome(REFUSED, re.sub(rf"^.*?line \d+: |{re.escape(str(folder))}/", "", str(error)))
        train_and_compare(name, base, processor, "full", chats)
        generate_and_compare(name, base, processor, chats)
    slow = re.search(r"one example at a time: (.*)\.", said.getvalue())
    return Outcome(OWN if slow else FAST, ". ".join([sweep.short(slow[1]), *notes] if slow else notes))


def _outcomes(names):
    for name in names:
        print(f"{name}: {(result := sweep.outcome_or_failure(name, outcome)).verdict}. {result.reason}", flush=True)
        yield name, result


def _with_torchvision(needs, python):
    """Yields the outcomes in another Python, which has the libraries that these types need."""
    with tempfile.NamedTemporaryFile("r") as file:
        command = [python, "-m", "tests.model.architectures.picture_sweep", "--json", file.name, *needs]
        subprocess.run(command, cwd=sweep.PAGE.parents[1], check=True)
        for name, (verdict, reason) in json.load(file).items():
            yield name, Outcome(verdict, ". ".join(filter(None, [reason, needs[name] * (verdict in (FAST, OWN))])))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TYPE")
    parser.add_argument("--torchvision", metavar="PYTHON", help="without it, the types that need it keep their rows")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the outcomes there, and not into the page")
    options = parser.parse_args()
    if is_torchvision_available() and not options.json:
        sys.exit("The table says which types need torchvision, so write it from a Python that lacks that.")
    if unknown := set(options.names) - set(tiny.TYPES):
        sys.exit(f"transformers has no such type: {', '.join(sorted(unknown))}.")
    outcomes = dict(_outcomes(name for name in tiny_seeing.TYPES if name in options.names or not options.names))
    if options.json:
        options.json.write_text(json.dumps(outcomes))
        return
    needs = {name: each.reason for name, each in outcomes.items() if each.reason in NEEDS.values()}
    if needs and options.torchvision:
        outcomes |= dict(_with_torchvision(needs, options.torchvision))
    else:
        outcomes |= {name: each for name, each in sweep.recorded(HEADING).items() if name in needs}
    sweep.write_table(HEADING, (sweep.recorded(HEADING) if options.names else {}) | outcomes)
    if failed := [name for name, each in outcomes.items() if each.verdict == FAILED]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
