"""Writing the model card, which names a model's base model, training data, method and recipe."""

import re
from pathlib import Path
from typing import Any

from treadle.checkpoint.metadata import ModelMetadata
from treadle.recipe.descriptions import method_phrase
from treadle.recipe.parsing import to_yaml

CARD = "README.md"


def model_card(metadata: ModelMetadata, is_adapter: bool) -> str:
    """Return the text of a model's README.md. `metadata` must have a recipe.

    The text for metadata of format version 1 must never change. Such a folder has no checksums, so treadle detects an
    edited card by comparing it with this text.
    """
    recipe, stages = metadata.recipe or {}, metadata.earlier_stages
    base = (stages[0]["recipe"] if stages else recipe)["model"]["path"]
    sources = [source for stage in [*(each["recipe"] for each in stages), recipe] for source in _sources(stage)]
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if metadata.head else "text-generation",
        "tags": ["treadle", *(name for name in ("lora", "ternary") if recipe.get(name))],
    }
    parent = recipe["model"]["path"] if is_adapter else base
    header |= {"base_model": parent} if parent and not parent.startswith(".") else {}
    ids = list(dict.fromkeys(path for path in sources if not path.startswith((".", "builtin:"))))
    header |= {"datasets": ids} if ids else {}
    facts = {
        "Base": _code(base) if base else "none",
        "Data": _data(recipe),
        "Method": _method(recipe, is_merged=not is_adapter),
        "Steps": f"{metadata.step:,}" if metadata.step is not None else "not recorded",
    }
    if metadata.head and len(labels := metadata.head["labels"]) > 1:
        facts["Labels"] = ", ".join(map(_code, labels))
    if metadata.last_step not in (None, metadata.step):
        facts["Steps"] += f", which scored better than the last of {metadata.last_step:,}"
    text = to_yaml(recipe)
    fence = _backticks(text, 3)
    return "\n".join(
        [
            f"---\n{to_yaml(header)}---\n",
            f"# {_code(Path(recipe['output']).name)}\n\nTrained with treadle.\n",
            *(f"- {name}: {value}" for name, value in facts.items()),
            *_stage_lines("Earlier stages", stages),
            *_against_float(metadata.against_float),
            f"\n## Recipe\n\nLocal paths are cut to their last names.\n\n{fence}yaml\n{text}{fence}\n",
        ]
    )


def merged_card(metadata: ModelMetadata) -> str:
    """Return the text of the README.md of a model that was merged from adapters with weights."""
    assert metadata.merged
    base, adapters = metadata.merged["base"], metadata.merged["adapters"]
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["treadle", "lora", "merge"]}
    return "\n".join(
        [
            f"---\n{to_yaml(header | ({} if base.startswith('.') else {'base_model': base}))}---\n",
            f"# Merged adapters\n\nMerged with treadle: {_code(base)}, plus each adapter's update times its weight.\n",
            *(f"- {_code(each['name'])}: weight {each['weight']:g}" for each in adapters),
            *_stage_lines("Training of the base and the adapters", metadata.earlier_stages),
            "",
        ]
    )


def _sources(recipe: dict[str, Any]) -> list[str]:
    return [source["path"] for source in recipe["data"]["train"]]


def _data(recipe: dict[str, Any]) -> str:
    share = (recipe.get("ternary") or {}).get("own_text", 0)
    own = [f"text that the float model wrote ({share:.0%})"] if share else []
    return ", ".join([*map(_code, _sources(recipe) if share < 1 else ()), *own])


def _method(recipe: dict[str, Any], is_merged: bool = False) -> str:
    method = "in full" if recipe["model"]["path"] else "from scratch"
    if recipe.get("lora"):
        method = ("QLoRA" if recipe["model"].get("load_in_4bit") else "LoRA") + (", merged" if is_merged else "")
    if recipe.get("ternary"):
        method += ", with ternary weights and int8 activations"
        if kept := recipe["ternary"].get("keep_float"):
            method += f", except in {', '.join(map(_code, kept))}"
    return method + method_phrase(recipe, _code)


def _stage_lines(heading: str, stages: list[dict[str, Any]]) -> list[str]:
    """Return the lines of a section that lists stages of training, or no lines if there are no stages."""
    lines = [
        f"{number}. Data: {_data(stage['recipe'])}. Method: {_method(stage['recipe'])}. "
        f"Steps: {'not recorded' if stage['step'] is None else format(stage['step'], ',')}."
        for number, stage in enumerate(stages, 1)
    ]
    return [f"\n## {heading}\n", *lines] if lines else []


def _against_float(figures: list[dict[str, Any]]) -> list[str]:
    """Return the lines of a table that compares a ternary model's perplexities with the float model's."""
    rows = [f"| {each['text']} | {each['float']:,.1f} | {each['ternary']:,.1f} |" for each in figures]
    table = ["| Text | Float | Ternary |", "|---|---|---|", *rows]
    return ["\n## Perplexity against the float model\n", *table] if rows else []


def _code(text: str) -> str:
    """Return the text as a Markdown code span, so that any Markdown or HTML in it is shown literally."""
    quote, text = _backticks(text, 1), " ".join(text.split())
    return f"{quote} {text} {quote}" if "`" in text else f"`{text}`"


def _backticks(text: str, fewest: int) -> str:
    """Return a run of at least `fewest` backticks that is longer than any run in the text."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
