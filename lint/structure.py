"""Checks on the source that ruff and import-linter can't make. `make lint` runs this.

Only the recipe, the command line and the methods may know which method a run has, and no folder may be a heap.
"""

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

MAY_KNOW_METHODS = ("cli", "recipe", "methods")
METHOD_SECTIONS = {"rl", "preference", "distill", "classify", "rollouts"}
ALSO_A_METRIC = "reward"  # As a key, this section counts only with one of its own keys after it.
SOURCE_BASES = {"Running", "Method", "CompiledSource"}  # Their subclasses count too.
ROW_SOURCES = {"Windows", "Examples", "Comparisons", "ScoredExamples"}
MOST_MODULES = 14


def problems(package: Path) -> Iterator[str]:
    trees = {file: ast.parse(file.read_bytes()) for file in sorted(package.rglob("*.py"))}
    sources = _with_subclasses(SOURCE_BASES, [node for tree in trees.values() for node in ast.walk(tree)]) | ROW_SOURCES
    for file, tree in trees.items():
        for node in ast.walk(tree) if file.relative_to(package).parts[0] not in MAY_KNOW_METHODS else ():
            if section := _section_read_by(node):
                yield f"{file}:{node.lineno}: this reads the recipe's {section}. Ask the method or its traits instead."
            if _is_call_of(node, "isinstance", "issubclass") and (asked := _names_in(node.args[1]) & sources):
                yield f"{file}:{node.lineno}: this asks whether a source is a {min(asked)}. Give the class a method."
    for folder, count in Counter(file.parent for file in trees if not file.name.startswith("__")).items():
        if count > MOST_MODULES:
            yield f"{folder} has {count} modules, and the limit is {MOST_MODULES}. Give a topic a folder of its own."


def _section_read_by(node: ast.AST) -> str | None:
    """Return the section in `x.rl`, `x["rl"]`, `x.get("rl")` or `getattr(x, "rl")`, if it is a method's."""
    name = node.attr if isinstance(node, ast.Attribute) else None
    if isinstance(node, ast.Subscript):
        name = getattr(node.slice, "value", None)
    elif _is_call_of(node, "get", "getattr"):
        name = next((each.value for each in node.args if isinstance(each, ast.Constant)), None)
    if not isinstance(name, str):
        return None
    is_reward = name.startswith(f"{ALSO_A_METRIC}.") or (name == ALSO_A_METRIC and isinstance(node, ast.Attribute))
    return name if is_reward or name.partition(".")[0] in METHOD_SECTIONS else None


def _is_call_of(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", None)) in names


def _names_in(node: ast.AST) -> set[str]:
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)}


def _with_subclasses(names: set[str], nodes: list[ast.AST]) -> set[str]:
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    found = names | {each.name for each in classes if any(_names_in(base) & names for base in each.bases)}
    return found if found == names else _with_subclasses(found, classes)


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
