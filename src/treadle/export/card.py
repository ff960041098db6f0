"""The model card: what a model was made from, on what, and how."""

import re
from pathlib import Path
from typing import Any

from treadle.recipe import Recipe
from treadle.recipe.parsing import to_yaml

CARD = "README.md"


def shareable(recipe: Recipe) -> dict[str, Any]:
    """The recipe with local paths cut to their last names, since a model folder gets published."""

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key == "system" else shortened(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(shortened, value))
        if not isinstance(value, str) or not Path(value).is_absolute():
            return value
        path = Path(value)
        return "./" + (f"{path.parent.name}/{path.name}" if path.name in ("final", "best") else path.name)

    return shortened(recipe.to_dict())


def model_card(recipe: dict[str, Any], step: int | None, is_adapter: bool) -> str:
    base, sources = recipe["model"]["path"], [source["path"] for source in recipe["data"]["train"]]
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["treadle", *(name for name in ("lora", "ternary") if recipe.get(name))],
    }
    header |= {"base_model": base} if base and not base.startswith(".") else {}
    header |= {"datasets": ids} if (ids := [path for path in sources if not path.startswith((".", "builtin:"))]) else {}
    method = "in full" if base else "from scratch"
    if recipe.get("lora"):
        method = ("QLoRA" if recipe["model"].get("load_in_4bit") else "LoRA") + ("" if is_adapter else ", merged")
    if recipe.get("ternary"):
        method += ", with ternary weights and int8 activations"
    if recipe.get("distill"):
        method += f", distilled from {_code(recipe['distill']['teacher'])}"
        method += " on its own replies" if recipe["distill"].get("on_policy") else ""
    if recipe.get("preference"):
        method += f", on preferences with the {recipe['preference']['loss']} loss"
    if rl := recipe.get("rl"):
        method += f", by RL ({rl['advantage']}) on the rewards {', '.join(map(_code, rl['rewards']))}"
    facts = {
        "Base": _code(base) if base else "none",
        "Data": ", ".join(map(_code, sources)),
        "Method": method,
        "Steps": f"{step:,}" if step is not None else "not recorded",
    }
    text = to_yaml(recipe)
    fence = _backticks(text, 3)
    return "\n".join(
        [
            f"---\n{to_yaml(header)}---\n",
            f"# {_code(Path(recipe['output']).name)}\n\nTrained with treadle.\n",
            *(f"- {name}: {value}" for name, value in facts.items()),
            f"\n## Recipe\n\nLocal paths are cut to their last names.\n\n{fence}yaml\n{text}{fence}\n",
        ]
    )


def _code(text: str) -> str:
    """A code span, inside which Markdown and HTML stay text."""
    quote, text = _backticks(text, 1), " ".join(text.split())
    return f"{quote} {text} {quote}" if "`" in text else f"`{text}`"


def _backticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
