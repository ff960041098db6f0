import random
import re
from pathlib import Path

import pytest

from tests.support import helpers, pages

GUIDES = sorted((pages.ROOT / "docs/guides").glob("*.md"))
each_guide = pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)


@pytest.fixture
def stand_in(guide, tmp_path_factory, seeing_model):
    """A tiny model whose context has room for the schemas of two tools, and for agents a whole episode too."""
    if guide.stem == "pictures":
        return seeing_model()
    context = 1536 if guide.stem == "agents" else 512
    return helpers.save_tiny_model("llama", tmp_path_factory.mktemp("stand-in"), max_position_embeddings=context)


def wording(line):
    return re.findall(r"[^\W\d]+", line)


def unprinted(shown, printed):
    """Return the lines of `shown` that no printed line matches. Numbers may differ, and words may be trimmed away."""

    def is_trimmed_from(line, whole):
        remaining = iter(wording(whole))
        return all(word in remaining for word in wording(line))

    lines = printed.splitlines()
    return [line for line in shown.splitlines() if not any(is_trimmed_from(line, whole) for whole in lines)]


@pytest.mark.sampled(1)
@each_guide
def test_a_guide_runs_and_prints_what_it_shows(guide, cli, stand_in, tmp_path, monkeypatch):
    """Blocks marked `text` are treadle's messages. What a model wrote is in unmarked blocks, and is not compared."""
    monkeypatch.chdir(tmp_path)
    draw = random.Random(0)
    Path("python-help.txt").write_text("".join(helpers.sentence(draw, 12) + ".\n" for _ in range(240)))
    page = guide.read_text()

    ran = pages.follow(page, cli, model=stand_in, text="python-help.txt", rows=160)

    shown = "".join(content for language, content in pages.blocks(page) if language == "text")
    assert shown
    assert unprinted(shown, "".join(command.printed for command in ran)) == []
    named = re.findall(r"`(runs/[\w./-]+)`", page) + re.findall(r"--out (\S+)", page)
    assert named and [name for name in named if not Path(name).exists()] == []
    runs = re.findall(r"output=(runs/[\w-]+)", page)
    assert runs and all(helpers.metrics(run)[-1]["step"] == pages.STEPS for run in runs)


def test_lines_that_were_not_printed_are_noticed():
    printed = "step 2/2  valid  loss 5.1  perplexity 164.02\nIt fits."
    alive, dead = ["step 9/9  valid  loss 0.3", "...", "It fits."], ["step 9/9  valid  reward 0.3", "loss 1  valid"]
    assert unprinted("\n".join(alive + dead), printed) == dead


@each_guide
def test_a_guide_names_only_keys_that_exist(guide):
    """Most keys are only mentioned in the prose, so running the guide does not check them."""
    keys = set(re.findall(r"(?m)^\| `(\w+\.\w+)`", (pages.ROOT / "docs/recipes.md").read_text()))
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = set(re.findall(rf"`'?((?:{sections})\.\w+)", guide.read_text()))
    assert named and named - keys == set()


def test_the_readme_lists_every_guide():
    listed = re.findall(r"\]\((docs/guides/[\w-]+\.md)\)", (pages.ROOT / "README.md").read_text())
    assert GUIDES and {pages.ROOT / path for path in listed} == set(GUIDES)
