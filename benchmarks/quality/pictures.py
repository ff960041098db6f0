"""Follow the guide to pictures from an empty cache, and check its model against shuffled pictures and transformers.

docs/benchmarks.md describes the method.
"""

import argparse
import json
import math
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.measure import ROOT, machine, print_row, print_table, read_metrics

GUIDE = ROOT / "docs/guides/pictures.md"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCORES = ["exact_match", "colour", "shape", "corner"]
REPLY_TOKENS = 16
# For each word of an answer, a plain question that an untrained model can answer in its own way.
QUESTIONS = [
    "What colour is the shape?",
    "What shape is this?",
    "Is the shape at the top or the bottom of the image?",
    "Is the shape on the left or the right of the image?",
]


def blocks():
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", GUIDE.read_text())


def run_in(folder, *arguments):
    """Run Python in a folder, and return its output, which is also shown beside its messages."""
    done = subprocess.run([sys.executable, *arguments], cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="", file=sys.stderr)
    return done.stdout


def draw_pictures(folder):
    """Run the guide's first script, which writes pictures/, train.jsonl and test.jsonl."""
    run_in(folder, "-c", next(content for language, content in blocks() if language == "python"))


def follow(folder, seed):
    """Run all of the guide's blocks in `folder`, and return what each command printed, by the command's name."""
    printed = {}
    for language, content in blocks():
        if named := re.match(r"# (\w+\.py)\n", content):
            (folder / named[1]).write_text(content)
        elif language == "python":
            run_in(folder, "-c", content)
        for line in re.findall(r"(?m)^treadle (.*)", content.replace("\\\n", "")) if language == "sh" else ():
            words = shlex.split(line)
            words += {"finetune": ["data.cache=cache", f"seed={seed}"], "eval": ["data.cache=cache"]}.get(words[0], [])
            printed[words[0]] = run_in(folder, "-m", "treadle", *words)
    return printed


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def predict(folder, model, data, *settings):
    """Return the rows of a file in `folder`, each with treadle's greedy reply."""
    options = "--data", data, "--out", "replies.jsonl", "--overwrite", "--max-tokens", str(REPLY_TOKENS)
    run_in(folder, "-m", "treadle", "predict", model, *settings, *options)
    return read_rows(folder / "replies.jsonl")


def plain_replies(export, folder, rows):
    """Yield the greedy reply to each row from an export, with nothing but transformers."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor, model = AutoProcessor.from_pretrained(export), AutoModelForImageTextToText.from_pretrained(export)
    for row in rows:
        content = [{"type": "image", "path": str(folder / row["image"])}, {"type": "text", "text": row["question"]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
        ids = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
        yield processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def words_of(text):
    return re.findall(r"\w+", text.lower())


def choices(folder):
    """Return the words that can stand at each place of an answer."""
    answers = [words_of(row["answer"]) for row in read_rows(folder / "train.jsonl")]
    return [set(words) for words in zip(*answers, strict=True)]


def percentages(shares):
    return [f"{share:.1%}" for share in shares]


def measure_guide(folder, seed):
    started = time.perf_counter()
    printed = follow(folder, seed)
    minutes = (time.perf_counter() - started) / 60
    before, *_, after = (line for line in read_metrics(folder / "runs/shapes") if SCORES[0] in line)
    shuffled = [float(re.search(rf"(?m)^{name} +([\d.]+)", printed["eval"])[1]) for name in SCORES]
    colours, shapes, *sides = map(len, choices(folder))
    counts = [colours, shapes, math.prod(sides)]
    scores = {
        "Before training": [before[name] for name in SCORES],
        "After training": [after[name] for name in SCORES],
        "After, with shuffled pictures": shuffled,
        "Chance": [1 / count for count in (math.prod(counts), *counts)],
    }
    print_table(["Model", *SCORES], [[name, *percentages(shares)] for name, shares in scores.items()])
    print(f"\nThe guide took {minutes:.1f} minutes.", flush=True)
    rows = predict(folder, "runs/shapes", "test.jsonl")
    plain = plain_replies(folder / "shapes-merged", folder, rows)
    same = sum(row["prediction"].strip() == reply.strip() for row, reply in zip(rows, plain, strict=True))
    print(f"In plain transformers, the export gives treadle's reply to {same} of {len(rows)} pictures.")


def measure_untrained(folder, edges):
    """Print what the untrained model sees. A reply is right if it has the right word and none of the wrong ones."""
    draw_pictures(folder)
    rows, words = read_rows(folder / "test.jsonl"), choices(folder)
    asked = [row | {"question": question, "place": place} for row in rows for place, question in enumerate(QUESTIONS)]
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in asked))
    print_table(["Untrained, at", "All four", "Colour", "Shape", "Top or bottom", "Left or right"], [])
    for edge in edges:
        right = [
            words[row["place"]] & set(words_of(row["prediction"])) == {words_of(row["answer"])[row["place"]]}
            for row in predict(folder, MODEL, "questions.jsonl", f"data.max_pixels={edge**2}")
        ]
        parts = [right[place :: len(QUESTIONS)] for place in range(len(QUESTIONS))]
        whole = list(map(all, zip(*parts, strict=True)))
        print_row([f"{edge} pixels", *percentages(sum(each) / len(rows) for each in (whole, *parts))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the training; the pictures stay the same")
    parser.add_argument("--folder", type=Path, help="a new folder in which to keep the pictures and the run")
    parser.add_argument(
        "--untrained", type=int, nargs="+", metavar="EDGE", help="instead, question the untrained model at these sizes"
    )
    args = parser.parse_args()
    if args.folder and args.folder.exists():
        parser.error(f"{args.folder} exists, so its cache may not be empty")
    print(machine(), "\n")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if args.untrained:
            measure_untrained(folder, args.untrained)
        else:
            measure_guide(folder, args.seed)


if __name__ == "__main__":
    main()
