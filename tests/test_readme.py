import io
import re
import shlex
from pathlib import Path

from tests import helpers

ROOT = Path(__file__).parents[1]


def test_the_readmes_commands(cli, tiny_model, text, pairs, tmp_path, monkeypatch):
    """As they are written, but for a stand-in model and few steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("wool\n"))
    Path("plays.txt").write_text(text.read_text() * 4)
    pairs = [pair | {"answer": f"{pair['answer']} {number}"} for number, pair in enumerate(pairs)]
    helpers.write_jsonl(Path("math.jsonl"), pairs[:40])
    helpers.write_jsonl(Path("held-out.jsonl"), pairs[40:])
    preferred = [{"prompt": pair["question"], "chosen": pair["answer"], "rejected": "no"} for pair in pairs]
    helpers.write_jsonl(Path("pairs.jsonl"), preferred)
    readme = (ROOT / "README.md").read_text()
    readme = re.sub(r"HuggingFaceTB/[\w-]+", str(tiny_model()), readme)
    commands = [shlex.split(line) for line in re.findall(r"^treadle (.*)", readme, re.MULTILINE)]
    for words in commands:
        steps = {"pretrain": 2, "finetune": 2, "dpo": 2, "grpo": 2, "ternarize": 2, "train": 3}.get(words[0])
        words += ["rl.max_tokens=4"] * (words[0] == "grpo")
        code, out, err = cli(*words, *[f"train.steps={steps}", "log.sample_tokens=4"] * bool(steps))
        assert code == 0, (words, err)
        assert "eval.metrics=final_number" not in words or re.search(
            r"final_number: [\d.]+ ± [\d.]+ before training, and [\d.]+ ±", out
        )
    assert len(commands) >= 12 and helpers.metrics("runs/math")[-1]["step"] == 3
    assert all(
        Path(name).is_file()
        for name in ("math-merged/README.md", "plays.gguf", "tuned.gguf", "runs/plays/comparison.html")
    )


def test_links_between_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / file).is_file(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE) if heading else [""]
            assert heading in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], page.name
