"""The public names, each imported on first use so that `treadle --help` does not wait for torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAMES = {  # the module that defines each, and any other from which a release has offered it
    "InputError": ("errors", None),
    "TreadleError": ("errors", None),
    "Recipe": ("recipe", None),
    "write_report": ("report", None),
    "train": ("training.launch", "launch"),
    "Outcome": ("distributed.stopping", "stopping"),
    "plan": ("planning.summary", "planning"),
    "inspect": ("planning.inspection", "inspection"),
    "tokenize": ("planning.inspection", "inspection"),
    "evaluate": ("evaluation.command", "inference"),
    "Score": ("evaluation.held_out", "evaluation"),
    "generate": ("inference.chat", "inference"),
    "Chat": ("inference.chat", "inference"),
    "load": ("inference.generation", None),
    "predict": ("inference.prediction", None),
    "evaluate_tasks": ("evaluation.harness", None),
    "sweep": ("training.grid", None),
    "export_model": ("export.command", "exporting"),
}


def lazy_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of the package, or of a module that once held public names."""

    def find(name: str) -> Any:
        if name not in NAMES or module not in ("treadle", f"treadle.{NAMES[name][1]}"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(f"treadle.{NAMES[name][0]}"), name)

    return find


class _FormerModules:
    """An import hook for those of the former modules that no longer exist. It is asked last."""

    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        is_former = any(name == f"treadle.{former}" for _, former in NAMES.values() if former)
        return ModuleSpec(name, self) if is_former else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lazy_names(module.__name__)


sys.meta_path.append(_FormerModules())
