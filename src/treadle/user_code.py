"""Loading the user's own functions that a recipe names as `FILE.py:name`, and reporting their errors by file and
line."""

import inspect
import json
import math
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from treadle.errors import InputError, TreadleError, is_out_of_memory
from treadle.files import digest, sha256

FROM_PYTHON = "<python>"
"""The placeholder that a stored recipe has instead of a file name for a function passed to `treadle.train`."""
JUDGE = "judge:"
"""The prefix of a metric or a reward that is a judge, as in `judge:helpful.yaml`."""


@dataclass(frozen=True)
class UserFunction:
    """A user's function, wrapped so that its errors name the function and its role in the run."""

    role: str  # such as "objective"
    function: Any

    @classmethod
    def of(cls, role: str, function: Any, *parameters: str) -> "UserFunction":
        """Wrap a function, raising InputError if it is a class, is async, or can't be called with these parameters."""
        found = cls(role, function)
        try:
            with suppress(ValueError):  # some built-in functions have no signature
                inspect.signature(function).bind(*parameters)
        except TypeError:
            raise InputError(str(found.error(f"must be a function that takes ({', '.join(parameters)})."))) from None
        if inspect.isclass(function) or inspect.iscoroutinefunction(function):
            raise InputError(str(found.error("must be a plain function or an instance, not a class or async.")))
        return found

    def __call__(self, *arguments: Any) -> Any:
        return self.guarded(lambda: self.function(*arguments))

    def guarded(self, call: Callable[[], Any]) -> Any:
        """Return the result of `call`, turning its error into a TreadleError that shows the user's traceback."""
        try:
            return call()
        except BaseException as error:  # SystemExit and asyncio's CancelledError too
            if is_out_of_memory(error) or isinstance(error, KeyboardInterrupt):
                raise
            raise TreadleError(f"The {self.role} {name_of(self.function)} failed:\n{_user_traceback(error)}") from error

    def is_score(self, value: Any) -> bool:
        """Return whether a value that the function gave can be a score or a reward: a finite number, or None."""
        return value is None or (hasattr(value, "__float__") and math.isfinite(self.guarded(value.__float__)))

    def error(self, problem: str) -> TreadleError:
        """Return an error whose message names the function, its file and line, and then the `problem`."""
        code = getattr(self.function, "__code__", None)
        place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        return TreadleError(f"The {self.role} {name_of(self.function)}{place} {problem}")


def name_of(function: Any) -> str:
    """Return the name of a function, of the function inside a `partial`, or of a callable object's class."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def placeholder_for(code: Any) -> str:
    """Return the reference that stands in a recipe for a function or a class that was passed from Python."""
    return f"{FROM_PYTHON}:{name_of(code)}"


def one_or_several(passed: Any) -> list[Any]:
    """Return as a list an argument that takes either one name or function, or several."""
    return [passed] if isinstance(passed, str) or callable(passed) else list(passed)


def code_digest(function: Any) -> str:
    """Return a hash of the file that defines a function, or of its bytecode if it has no file, as in a notebook."""
    function = inspect.unwrap(getattr(function, "start" if inspect.isclass(function) else "func", function))
    if not (code := getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)):
        return name_of(function)
    with suppress(OSError):
        return sha256(Path(code.co_filename))
    return _compiled_digest(code)


def _compiled_digest(code: CodeType) -> str:
    constants = [_compiled_digest(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts]
    return digest(code.co_code.hex(), code.co_names, constants)


def absolute_reference(reference: str, key: str) -> str:
    """Return `FILE.py:name` with an absolute path, after checking its form and that the file exists. No code is run."""
    file, _, name = reference.rpartition(":")
    if file == FROM_PYTHON:
        return reference
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"{key}: expected FILE.py:name, such as mine.py:my_function, but got {reference!r}.")
    if not Path(file).is_file():
        raise InputError(f"{key}: {file}: no such file. Relative paths start from {Path.cwd()}.")
    return f"{Path(file).absolute()}:{name}"


def judge_file(reference: str) -> Path | None:
    """Return the file of a metric or reward that is written `judge:FILE`, or None for any other."""
    return Path(reference[len(JUDGE) :].strip()).expanduser() if reference.lower().startswith(JUDGE) else None


def file_of(reference: str) -> str:
    """Return the file of `FILE.py:name` or `judge:FILE`, or an empty text for a name that has none."""
    return str(judge_file(reference) or reference.rpartition(":")[0])


def score_name(reference: str) -> str:
    """Return the name under which a metric or reward is shown: its function's name, or its judge's file's stem."""
    return file.stem if (file := judge_file(reference)) else reference.rpartition(":")[2]


def absolute_score(reference: str, key: str) -> str:
    """Return a metric or reward that is `FILE.py:name` or `judge:FILE` with an absolute path to its existing file."""
    if not (file := judge_file(reference)):
        return absolute_reference(reference, key)
    if not file.is_file():
        raise InputError(f"{key}: {file}: no such file, for judge:FILE.yaml. Relative paths start from {Path.cwd()}.")
    return f"{JUDGE}{file.absolute()}"


@contextmanager
def loader(passed: Mapping[tuple[str, str], Any] = {}) -> Iterator[Callable[[str, str], Any]]:
    """Yield a function that takes a `FILE.py:name` reference and its recipe key, and returns the object it names.

    Each file runs once, and can import its neighbours as a script can. `passed` holds the objects that were passed from
    Python, each under its recipe key and the reference that stands for it.
    """
    files: dict[str, dict[str, Any]] = {}

    def load(reference: str, key: str) -> Any:
        if (key, reference) in passed:
            return passed[key, reference]
        file, _, name = absolute_reference(reference, key).rpartition(":")
        if file == FROM_PYTHON:
            raise InputError(
                f"This run's {key}, {name}, was passed from Python. Pass it to treadle.train again, "
                f"or set {key}=FILE.py:{name}."
            )
        if file not in files:
            module = ModuleType(_module_name(Path(file)))
            module.__file__, files[file] = file, vars(module)
            sys.modules[module.__name__] = module  # so that pickle finds it, as a process pool needs
            sys.path.append(str(Path(file).parent))
            try:
                exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
            except (Exception, SystemExit) as error:
                raise InputError(f"{key}: {file} failed as it was loaded:\n{_user_traceback(error)}") from error
        if name not in files[file]:
            own = files[file]["__name__"]
            known = [each for each, value in files[file].items() if getattr(value, "__module__", "") == own]
            raise InputError(f"{key}: {file} has no {name}. It defines: {', '.join(known) or 'no function'}.")
        return files[file][name]

    try:
        yield load
    finally:
        for file, names in files.items():
            sys.modules.pop(names["__name__"], None)
            with suppress(ValueError):
                sys.path.remove(str(Path(file).parent))


def _module_name(file: Path) -> str:
    """Return the module name for a user's file.

    This is the file's stem, by which a spawned process can import it, unless that name is taken or is not valid.
    """
    name = file.stem
    found = PathFinder.find_spec(name) if name.isidentifier() else None
    is_others = name in sys.modules or name in sys.stdlib_module_names or (found and found.origin != str(file))
    return name if name.isidentifier() and not is_others else f"treadle_file_{abs(hash(file))}"


def _user_traceback(error: BaseException) -> str:
    """Format an error's traceback without the frames of treadle, asyncio and concurrent.futures."""
    report = traceback.TracebackException.from_exception(error)
    ours = (
        str(Path(__file__).parent) + "/",
        *(f"{sysconfig.get_path('stdlib')}/{package}/" for package in ("asyncio", "concurrent")),
    )
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format(chain=False)).removeprefix("Traceback (most recent call last):\n").rstrip()


def copy_as_json(state: dict[str, Any]) -> dict[str, Any]:
    """Copy a hook's or a method's state for a checkpoint. Raise TypeError if JSON would not preserve it exactly."""
    text = json.dumps(state)
    _require_unchanged_by_json(state)
    return json.loads(text)


def _require_unchanged_by_json(value: Any) -> None:
    if isinstance(value, tuple) or (isinstance(value, dict) and not all(isinstance(key, str) for key in value)):
        raise TypeError(f"{value!r:.40} would come back changed. Use lists, and text for keys")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _require_unchanged_by_json(item)
