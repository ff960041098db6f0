"""Reading another trainer's keys through a table of aliases, so that each is either converted or named."""

import math
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from treadle.cli.compat.aliases import NO_EFFECT, Alias
from treadle.errors import InputError

Table = Mapping[str, Alias]
"""From a key, or a pattern such as `liger_*`, to its alias."""


class Kind(Enum):
    """What a note is about, with the heading that it is printed under."""

    DIFFERS = "These keys have no equal, and the training will differ"
    UNKNOWN = "These keys are unknown and left out; check whether they change the training"
    ASSUMED = "Assumed"
    HANDLED = "These keys are about speed, memory, logging or saving, which treadle handles itself"
    IDLE = "These keys are empty, switched off, or have no effect beside the others"


class Notes:
    """What the user is told about one file. Notes name keys and not their values, which may be secrets."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._notes: dict[Kind, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def add(self, kind: Kind, subject: str, reason: str = "") -> None:
        self._notes[kind][reason].append(subject)

    def refusal(self, key: str, reason: str) -> InputError:
        return InputError(f"{self.path} can't be converted, because of {key}: {reason}.")

    def __str__(self) -> str:
        lines = []
        for kind in filter(self._notes.__contains__, Kind):
            lines.append(f"{kind.value}:")
            for reason, subjects in self._notes[kind].items():
                lines.append("  " + ": ".join(filter(None, [", ".join(dict.fromkeys(subjects)), reason])))
        return "\n".join(lines)


def differs(reason: str) -> Alias:
    """The alias of a key that changes the training when it is on, though not into another method."""
    return Alias("@differs", lambda _: reason)


def refused(reason: str) -> Alias:
    """The alias of a key that asks, when it is on, for a method that treadle does not have."""
    return Alias("@refused", lambda _: reason)


def handled(advice: str) -> Alias:
    """The alias of a key that leaves the training as it is, and whose purpose treadle serves in another way."""
    return Alias("@handled", lambda _: advice)


def each(keys: str, alias: Alias = NO_EFFECT) -> dict[str, Alias]:
    return dict.fromkeys(keys.split(), alias)


class Settings:
    """One mapping of a config, by its aliases' targets. A target with `@` that nothing takes is named as idle."""

    def __init__(self, content: Any, table: Table, notes: Notes, place: str = "") -> None:
        if not isinstance(content, dict):
            raise InputError(f"{notes.path}: {place} must hold `key: value` lines.")
        self.notes = notes
        self.values: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        self.place = place
        aliases = {key: _alias_of(str(key), table) for key in content}
        # That the method is missing matters more than any one value of its settings.
        for key in sorted(content, key=lambda key: getattr(aliases[key], "target", None) != "@refused"):
            self._read(f"{place}.{key}" if place else str(key), content[key], aliases[key])

    def _read(self, key: str, value: Any, alias: Alias | None) -> None:
        if value in (None, "", [], {}):
            self.notes.add(Kind.IDLE, key)
        elif alias is None:
            self.notes.add(Kind.UNKNOWN, key + _inner_keys(value))
        elif alias.target is None:
            self.notes.add(Kind.HANDLED, key + _inner_keys(value))
        elif alias.target not in ("@differs", "@refused", "@handled"):
            self._set(key, value, alias.target, alias)
        elif is_off(value):
            self.notes.add(Kind.IDLE, key)
        elif alias.target == "@refused":
            raise self.notes.refusal(key, alias.read(value))
        else:
            kind = Kind.DIFFERS if alias.target == "@differs" else Kind.HANDLED
            self.notes.add(kind, key + _inner_keys(value), alias.read(value))

    def _set(self, key: str, value: Any, target: str, alias: Alias) -> None:
        self.drop(target)  # another spelling of the same key
        try:
            self.values[target] = alias.read(value)
        except ValueError as error:
            raise InputError(f"{self.notes.path}: {key} is {value!r:.80}: {error}.") from None
        self._origins[target] = key

    def take(self, target: str, default: Any = None) -> Any:
        return self.values.pop(target, default)

    def key(self, target: str) -> str:
        """What the file calls the key that gave `target`."""
        return self._origins[target]

    def states(self, target: str) -> bool:
        return target in self._origins

    def note(self, kind: Kind, target: str, reason: str = "") -> None:
        self.notes.add(kind, self.key(target), reason)

    def refusal(self, target: str, reason: str) -> InputError:
        return self.notes.refusal(self.key(target), reason)

    def leave_out(self, kind: Kind, target: str, reason: str = "") -> None:
        self.notes.add(kind, self.key(target) + _inner_keys(self.take(target)), reason)

    def drop(self, *patterns: str) -> None:
        """Leave out the targets that match, and name their keys as idle."""
        for target in [found for found in self.values if any(fnmatchcase(found, pattern) for pattern in patterns)]:
            if self.states(target):
                self.leave_out(Kind.IDLE, target)
            else:
                self.take(target)

    def default(self, target: str, value: Any) -> None:
        """Write out the other trainer's default, where it is not treadle's."""
        self.values.setdefault(target, value)

    def finish(self) -> dict[str, Any]:
        self.drop("@*")
        return self.values


def _alias_of(key: str, table: Table) -> Alias | None:
    return table.get(key) or next((alias for pattern, alias in table.items() if fnmatchcase(key, pattern)), None)


def _inner_keys(value: Any) -> str:
    items = value if isinstance(value, list) else [value]
    keys = [f"{key}{_inner_keys(inner)}" for item in items if isinstance(item, dict) for key, inner in item.items()]
    return f" ({', '.join(dict.fromkeys(keys))})" if keys else ""


def is_off(value: Any) -> bool:
    return not value or str(value).lower() in ("false", "no", "off", "none")


def number(value: Any) -> float:
    try:
        found = float(str(value))
    except ValueError:
        found = math.nan
    if not math.isfinite(found):
        raise ValueError("expected a number")
    return int(found) if found.is_integer() else found


def count(value: Any) -> int:
    if not isinstance(found := number(value), int) or found < 1:
        raise ValueError("expected a positive whole number")
    return found


def text(value: Any) -> str:
    if isinstance(value, list | dict | bool):
        raise ValueError("expected text")
    return str(value)


def texts(value: Any) -> list[str]:
    return [text(item) for item in listed(value)]


def comma_separated(value: Any) -> list[str]:
    return [part.strip() for item in texts(value) for part in item.split(",") if part.strip()]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected `key: value` lines")
    return value
