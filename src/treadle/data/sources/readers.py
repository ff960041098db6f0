"""Reading data files as text or as rows of fields: plain text, JSON, JSON lines, CSV, TSV, Parquet and Arrow.

The type of a file is called its container, to tell it from the shape of its rows.
"""

import codecs
import csv
import io
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from treadle.data.sources.stray_quotes import QuoteCheck
from treadle.errors import InputError, first_line

log = logging.getLogger(__name__)

CONTAINERS = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".idx": "megatron",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
MAX_ROW_CHARS = 64 << 20
BLOCK_CHARS = 1 << 20
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
HEADER_CHARS = 1 << 20  # a table's header is sought within this many characters
BATCH_ROWS, BATCH_BYTES = 256, 16 << 20  # the most of a columnar file that is converted at once

Recognises = Callable[[Collection[str]], float]
"""A function that rates a row's field names: 1 if they make an example, less for only a prompt, and 0 for neither."""


class Record(NamedTuple):
    place: str  # for messages, such as "chats.jsonl, line 7"
    fields: dict[str, Any]
    file: Path = Path()


def suffix_of(path: Path) -> str:
    """Return the suffix that shows a file's type, ignoring a compression suffix such as `.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def container_of(path: Path) -> str:
    """Return a file's type, such as "jsonl" or "table". A file without a suffix is text."""
    suffix = suffix_of(path) or ".txt"
    if suffix not in CONTAINERS:
        raise InputError(f"{path}: can't read {suffix} files. treadle reads {', '.join(CONTAINERS)}.")
    return CONTAINERS[suffix]


def text_blocks(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        while block := file.read(BLOCK_CHARS):
            yield block


def text_lines(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        yield from _lines(path, file)


def records(
    path: Path,
    recognises: Recognises,
    inherited: Collection[str] = (),
    checks_quotes: bool = True,
    most_rows: int | None = None,
) -> Iterator[Record]:
    """Yield the rows of a file, or only its first `most_rows`.

    `recognises` helps to find a table's header, or the list of rows in a JSON object. `inherited` names the fields that
    rows take from such an object around them.
    """
    container = container_of(path)
    if container in ("parquet", "arrow"):
        yield from islice(_columnar(path, container), most_rows)
        return
    with _open_text(path) as file:
        if container == "table":
            yield from _table(path, file, recognises, checks_quotes, most_rows)
            return
        values = _json_lines(path, file) if container == "jsonl" else _json_rows(path, file, recognises, inherited)
        for place, value in islice(values, most_rows):
            if not isinstance(value, dict):
                raise InputError(f'{place}: expected an object such as {{"text": ...}}, but found {value!r:.40}')
            yield Record(place, value)


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(_open_bytes(path), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, at byte {_first_bad_byte(path)}. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}.") from None


def _open_bytes(path: Path) -> Any:
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        import pyarrow

        return pyarrow.input_stream(path, compression)
    return path.open("rb")


def _first_bad_byte(path: Path) -> int:
    """Return the offset at which a file stops being UTF-8. The decoder's error gives only an offset in its buffer."""
    decoder, position = codecs.getincrementaldecoder("utf-8")(), 0
    with _open_bytes(path) as file:
        try:
            while block := file.read(BLOCK_CHARS):
                position += len(block)
                decoder.decode(block)
        except UnicodeDecodeError as error:
            position -= len(error.object) - error.start
    return position


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS and not line.endswith("\n"):
            raise InputError(f"{path}, line {number}: it is over {MAX_ROW_CHARS >> 20} Mi characters. Divide it.")
        yield line


def _broken_json(place: str, error: Exception, remedy: str) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        return InputError(f"{place}: broken JSON ({error.msg}), at {error.doc[error.pos :][:30]!r}. {remedy}")
    return InputError(f"{place}: the JSON nests hundreds deep or holds an enormous number. Fix the row.")


def _json_lines(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(strict=False)
    for number, line in enumerate(_lines(path, file), 1):
        if not line.isspace():
            try:
                yield f"{path}, line {number}", decoder.decode(line)
            except (RecursionError, ValueError) as error:
                remedy = "Each line must be one whole object; a file of another layout should be named .json."
                raise _broken_json(f"{path}, line {number}", error, remedy) from None


def _json_rows(
    path: Path, file: TextIO, recognises: Recognises, inherited: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a .json file: a list of rows, rows one after another, or an object with one list of rows."""
    numbers = count(1)
    for value in _json_values(path, file):
        rows = [value]
        if isinstance(value, dict) and not recognises(value):
            lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            if len(lists) == 1 and recognises(lists[0][0]):
                shared = {name: item for name, item in value.items() if name in inherited and item is not lists[0]}
                rows = [shared | row if isinstance(row, dict) else row for row in lists[0]]
        yield from ((f"{path}, row {next(numbers)}", row) for row in rows)


def _json_values(path: Path, file: TextIO) -> Iterator[Any]:
    """Yield a JSON file's values one at a time, since `json.load` would need several times its size in memory."""
    decoder, between = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    text, position, number, in_list = "", 0, 1, False
    while True:
        position = between.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_list else "[", position):
            position, in_list = position + 1, not in_list
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (RecursionError, ValueError) as error:
            text, position = text[position:], 0
            more = file.read(min(max(BLOCK_CHARS, len(text)), max(0, MAX_ROW_CHARS - len(text))))
            if not more and (text or in_list):
                remedy = f"Is the file cut short, or a row over {MAX_ROW_CHARS >> 20} Mi characters?"
                raise _broken_json(f"{path}, row {number}", error, remedy) from None
            if not more:
                return
            text += more
        else:
            number += 1
            yield value


class _Header(NamedTuple):
    """The line that names a table's columns."""

    lines_above: int
    separator: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as in `question, answer`."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def _table(
    path: Path, file: TextIO, recognises: Recognises, checks_quotes: bool, most_rows: int | None
) -> Iterator[Record]:
    """Yield the rows of a CSV or TSV file."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = _lines(path, file)
    top: list[str] = []
    while len(top) < MAX_TITLE_LINES and sum(map(len, top)) < HEADER_CHARS and (line := next(lines, "")):
        top.append(line)
    if not (header := _header(path, top, recognises)):
        return
    quotes = QuoteCheck(header.separator, len(header.names), header.is_spaced)
    body = chain(top[header.lines_above + 1 :], lines)
    rows = _table_rows(path, body, header, quotes if checks_quotes else None)
    yield from islice(rows, most_rows)
    while quotes.is_in_doubt and next(rows, None):  # Later rows may show that a doubtful cell was quoted on purpose.
        pass
    quotes.finish()


def _header(path: Path, top: list[str], recognises: Recognises) -> _Header | None:
    """Return the header among a table's first lines, or None if they are all blank.

    The header is the first line that names known fields, and the character that divides it is the separator.
    """
    separators = "\t,;|" if suffix_of(path) == ".tsv" else SEPARATORS
    readings = [
        _Header(number, separator, next(csv.reader([line[:HEADER_CHARS]], delimiter=separator), []))
        for number, line in enumerate(top)
        for separator in separators
        if line.strip(f" \n{separators}")
    ]
    if not readings:
        return None

    def is_header(number: int, separator: str, cells: list[str]) -> bool:
        """Return whether this line names known fields and has only titles above it.

        A line with data above it is itself a row of data, which happens to hold a word such as `text`.
        """
        above = (other for at, divider, other in readings if at < number and divider == separator)
        return bool(recognises(cells)) and all(_filled(title) < max(2, _filled(cells)) for title in above)

    # With no known header, the first line serves, so that the first row's error lists the columns.
    headers = [reading for reading in readings if is_header(*reading)] or [
        reading for reading in readings if reading.lines_above == readings[0].lines_above
    ]

    def header_rank(number: int, separator: str, cells: list[str]) -> tuple:
        """Return a sort key that puts the likeliest header first.

        A line with a single cell ranks lower, since a title such as `Prompt` could pass for the header of a file of
        prompts.
        """
        fit = recognises(cells)
        return -fit, 0 < fit < 1 and _filled(cells) == 1, number, -len(cells)

    header = min(headers, key=lambda reading: header_rank(*reading))
    if header.lines_above:
        log.info("%s: the header is line %d, and what stands above it is passed over.", path, header.lines_above + 1)
    names = [name.strip().lower() for name in header.names if name.strip()]
    if len(set(names)) < len(names):
        raise InputError(f"{path}, line {header.lines_above + 1}: two columns have the same name. Rename one.")
    return header


def _table_rows(path: Path, body: Iterator[str], header: _Header, quotes: QuoteCheck | None) -> Iterator[Record]:
    """Yield the rows in the lines below a table's header, without those whose cells are all empty."""
    names, separator = header.names, header.separator
    watched = quotes.watching(body) if quotes else body
    reader = csv.reader(watched, delimiter=separator, strict=True, skipinitialspace=header.is_spaced)
    while True:
        place = f"{path}, line {header.lines_above + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{place}: {error}. A cell with a quote must be quoted, with its own doubled.") from None
        if cells is None:
            return
        if quotes:
            quotes.row(cells, place)
        if "".join(cells[len(names) :]).strip():
            raise InputError(f"{place}: {len(cells)} cells under {len(names)} names. Quote cells with {separator!r}.")
        # A header of one name does not show its separator, so a spreadsheet's empty row may be any of them.
        if "".join(cells).strip().strip(SEPARATORS if len(names) == 1 else ""):
            yield Record(place, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()})


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _columnar(path: Path, container: str) -> Iterator[Record]:
    """Yield the rows of a Parquet or Arrow file, converting only a small batch at a time."""
    import pyarrow
    import pyarrow.parquet

    numbers = count(1)
    try:
        with pyarrow.OSFile(str(path)) as file:
            if container == "parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                batches = table.iter_batches(
                    min((_rows_at_once(g.num_rows, g.total_byte_size) for g in groups), default=1)
                )
            elif file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                file.seek(0)
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                for start in range(0, len(batch), size := _rows_at_once(len(batch), batch.nbytes)):
                    for row in batch.slice(start, size).to_pylist():
                        yield Record(f"{path}, row {next(numbers)}", _as_written(row, batch.schema))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path}, row {next(numbers)}: not readable as {container}: {first_line(error)}") from None


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES * max(1, rows) // max(1, size)))


def _as_written(value: Any, kind: Any) -> Any:
    """Return a value as it was before Arrow stored it.

    Arrow gives every row the fields of all rows, so one tool's arguments gain those of the others as nulls. And
    `datasets` stores a field of mixed types as JSON text.
    """
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "field"):
        return {name: _as_written(item, kind.field(name).type) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and hasattr(kind, "value_type") and not isinstance(value[0], int):
        return [_as_written(item, kind.value_type) for item in value]
    return value
