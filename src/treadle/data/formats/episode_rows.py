"""Reading the rows of an environment or an agent, which need not hold a prompt."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from treadle.data.formats.shapes import CHAT_FIELDS, Items
from treadle.data.formats.template_args import TEMPLATE_ARGS
from treadle.data.sources.fields import by_name, field_name
from treadle.data.sources.readers import Record

ALL_COLUMNS = "*"
PROMPT_FIELDS = ("prompt", "messages", "conversations", "question", "instruction")
# These only number the rows, so two rows that differ in nothing else are the same task.
NUMBERING_COLUMNS = ("id", "idx", "index", "uid", "uuid", "unnamed: 0")


@dataclass
class EnvironmentItems(Items):
    """Rows whose prompt is one field, or is empty. The others may be secrets of the task, so they stay out of it."""

    reads: Collection[str] = ()  # the columns that the environment reads, by which a table's header is known too

    def _recognises(self, names: Collection[str]) -> float:
        is_read = not set(map(field_name, names)).isdisjoint(map(field_name, self.reads))
        return 1 if is_read and not self.source.columns else super()._recognises(names)

    def _named(self, record: Record) -> dict[str, Any]:
        if self.source.columns:
            return super()._named(record)
        row = by_name(record.fields, record.place)
        asked = next(({name: row[name]} for name in PROMPT_FIELDS if name in row), {"prompt": ""})
        return asked | {name: row[name] for name in (*CHAT_FIELDS, TEMPLATE_ARGS) if name in row}


def columns_read(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the values of a row that have these names, or all that describe its task for `ALL_COLUMNS`.

    The prompt is left out, since a row's digests cover that already.
    """
    wanted, row = set(map(field_name, names)), {field_name(name): value for name, value in fields.items()}
    prompt = next((name for name in PROMPT_FIELDS if name in row), None)
    return {
        name: value
        for name, value in row.items()
        if (name in wanted or (ALL_COLUMNS in wanted and name not in NUMBERING_COLUMNS))
        and name != prompt
        and value is not None
    }
