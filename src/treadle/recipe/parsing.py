"""Reading recipe files and `key=value` overrides into plain dictionaries, and merging them."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import permutations
from pathlib import Path
from typing import Any

import yaml

from treadle.errors import InputError

BUNDLED = Path(__file__).with_name("bundled")
MAX_FILE_BYTES = 16 << 20
MAX_VALUES = 1_000_000
MAX_DEPTH = 32

EXCLUSIVE_KEYS = [
    ("train.steps", "train.epochs", "train.rows"),
    ("optim.warmup_steps", "optim.warmup_ratio"),
    ("model.path", "model.preset"),
]
"""The groups of mutually exclusive keys. Setting one key of a group clears the others."""

TEXT_KEYS = {
    "output",
    "path",
    "train",
    "valid",
    "test",
    "seen",
    "cache",
    "dir",
    "resume",
    "chat_template",
    "teacher",
    "reference",
    "name",
    "project",
    "system",
    "start_from",
}
"""The last parts of the keys whose override is read as text even if it looks like a number, as in `output=1.10`."""

Overrides = Iterable[str] | Mapping[str, Any]


class _Loader(yaml.SafeLoader):
    """A YAML loader that rejects duplicate keys and reads scalars as YAML 1.2 does.

    PyYAML's own loader reads `6e-4` as text, `010` as 8 and `2025-01-01` as a date.
    """

    yaml_implicit_resolvers: dict = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that also quotes strings such as "6e-4", which `_Loader` would read back as numbers."""


for _tag, _pattern in {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[-+]?[0-9]+e[-+]?[0-9]+|[-+]?\.inf",
    "merge": r"<<",
}.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$", re.IGNORECASE), None)


def to_yaml(tree: Mapping[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def bundled_recipes() -> dict[str, Path]:
    """Return the path of each recipe that comes with treadle, by name."""
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"), key=lambda path: path.stem)}


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON file, and raise InputError unless it holds a mapping."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a file of settings.")
        content = _parse(path.read_bytes(), str(path), is_json=path.suffix.lower() == ".json")
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    if content is None:
        raise InputError(f"{path} is empty. `treadle recipes finetune` prints a recipe to start from.")
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines. `treadle recipes finetune` prints an example.")
    return content


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Parse `key=value` strings into a dictionary by dotted key. A mapping is copied as it is."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key or key.startswith("-"):
            raise InputError(f"Expected key=value, such as optim.lr=6e-4, but got {override!r}.")
        # Anything but a list, mapping or quoted string is one scalar, so `*.txt` and `a #b` need no YAML quotes.
        kind = _Loader("").resolve(yaml.ScalarNode, text, (True, False)).rpartition(":")[2]
        is_text = kind == "str" or (kind != "null" and key.rpartition(".")[2] in TEXT_KEYS)
        parsed[key] = text if is_text and not text.startswith(tuple("[{\"'")) else _parse(text, override)
    return parsed


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys of a nested recipe with their values.

    This descends into each section and into `model.config`. Any other mapping counts as a single value.
    """
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and ("." not in name or name == "model.config"):
            yield from leaves(value, f"{name}.")
        else:
            yield name, value


def overridden(tree: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a nested recipe with the dotted keys of `changes` set, and the keys that they exclude
    cleared."""
    result = copy.deepcopy(dict(tree))
    values = dict(leaves(changes))
    for group in EXCLUSIVE_KEYS:
        for key, rival in permutations(group, 2):
            if values.get(key) is not None:
                values.setdefault(rival, None)
    if "data.split" in values and "data.min_valid" not in values and isinstance(result.get("data"), dict):
        result["data"].pop("min_valid", None)  # an explicit split is taken exactly, and not raised to a minimum
    for key, value in values.items():
        *sections, last = key.split(".")
        node = result
        for section in sections:
            if node.get(section) is None:
                node[section] = {}
            node = node[section]
            if not isinstance(node, dict):
                raise InputError(f"Can't set {key}: {section} is a single value, with no keys of its own.")
        if value != {} or "." in key or node.get(last) is None:
            node[last] = copy.deepcopy(value)
    return result


def merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two dictionaries of dotted keys.

    A key in `upper` replaces the same key in `lower`, the keys nested under it, and the keys that it excludes.
    """
    rivals = {key for group in EXCLUSIVE_KEYS if any(upper.get(key) is not None for key in group) for key in group}
    parts = tuple(f"{key}." for key in upper)
    return {key: value for key, value in lower.items() if key not in rivals and not key.startswith(parts)} | dict(upper)


def _parse(text: str | bytes, origin: str, is_json: bool = False) -> Any:
    """Parse YAML or JSON, with limits on depth and size. `origin` names the file or override in an error."""
    try:
        content = json.loads(text) if is_json else yaml.load(text, _Loader)  # YAML refuses JSON's tabs
    except json.JSONDecodeError as error:
        raise InputError(f"{origin}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not valid YAML: {' '.join(str(error).split())}.") from None
    # YAML aliases can make a few lines stand for an endless tree.
    pending, visited = [(content, 0)], 0
    while pending:
        node, depth = pending.pop()
        visited += 1
        if depth > MAX_DEPTH or visited + len(pending) > MAX_VALUES:
            raise InputError(f"{origin} nests over {MAX_DEPTH} deep or holds over {MAX_VALUES:,} values.")
        if isinstance(node, dict | list):
            pending += [(child, depth + 1) for child in (node.values() if isinstance(node, dict) else node)]
    return content
