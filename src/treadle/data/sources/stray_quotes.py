"""Detecting rows of a CSV or TSV file that two stray quotes have joined into one cell.

A cell that begins with a quote runs to the next quote, over any number of lines. A program that writes tables intends
that. Somebody who types `"Hello` in one row and `5"` in a later one does not, yet the table is still valid.
"""

import re
from collections.abc import Iterable, Iterator

from treadle.errors import InputError

FEW_LINES = 5  # up to this many lines of a real cell may look like rows by chance
MANY_ROWS = 10


class QuoteCheck:
    """A check that follows a CSV reader through a table, and refuses cells that seem to have swallowed rows."""

    def __init__(self, separator: str, columns: int, is_spaced: bool) -> None:
        self._separator, self._columns = separator, columns
        # Unless the header has spaces too, a comma with a space after it is part of a sentence.
        self._divider = re.compile(re.escape(separator) + ("" if is_spaced or separator == "\t" else "(?! )"))
        self._lines: list[str] = []  # the lines of the row that is being read
        self._doubt: InputError | None = None
        self._plain_rows, self._has_real_quoting = 0, False

    @property
    def is_in_doubt(self) -> bool:
        """Whether a cell so far may have swallowed rows, and nothing has yet shown that the writer quotes cells."""
        return self._doubt is not None and not self._has_real_quoting

    def watching(self, lines: Iterable[str]) -> Iterator[str]:
        """Yield the lines unchanged, recording them for the next call of `row`."""
        for line in lines:
            self._lines.append(line)
            yield line

    def row(self, cells: list[str], place: str) -> None:
        """Check the cells of one row against the lines that have been read since the previous row."""
        lines, self._lines = self._lines, []
        if self._separator == "\t" and len(lines) == 1 and 0 < len(cells) < self._columns == lines[0].count("\t") + 1:
            raise InputError(f"{place}: two quotes join cells of the row. Put each cell in quotes and double its own.")
        if len(lines) > 1 and self._look_like_rows(lines) and not self._is_surely_quoted(lines, cells):
            is_sure = self._separator == "\t" or len(lines) > FEW_LINES or len(cells) != self._columns
            if self._columns > 1 and is_sure:
                raise self._refusal(place, len(lines))
            self._has_real_quoting |= self._columns == 1 and self._doubt is not None
            self._doubt = self._doubt or self._refusal(place, len(lines))
        elif len(lines) > 1 or self._is_surely_quoted(lines, cells) or any(self._separator in cell for cell in cells):
            self._has_real_quoting = True
        else:
            self._plain_rows += 1

    def finish(self) -> None:
        """Raise InputError for a doubtful row, unless the rest of the table shows that its writer quotes cells."""
        if self._doubt and self.is_in_doubt and (self._columns > 1 or self._plain_rows >= MANY_ROWS):
            raise self._doubt

    def _look_like_rows(self, lines: list[str]) -> bool:
        if self._columns == 1:  # any line would do as a row, but a list of rows has no paragraphs
            return len(lines) > FEW_LINES and all(map(str.strip, lines))
        rows = [self._divider.split(line) for line in lines if line.strip()]
        return sum(len(row) == self._columns and bool(row[0].strip()) for row in rows) >= 0.8 * len(rows)

    def _is_surely_quoted(self, lines: list[str], cells: list[str]) -> bool:
        """Return whether the row was quoted on purpose: a quote within a cell is doubled, or every cell is quoted."""
        written = "".join(lines)
        if '"' not in written:
            return False
        quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells]
        has_doubled = any('"' in cell and as_quoted in written for cell, as_quoted in zip(cells, quoted, strict=True))
        return has_doubled or (len(cells) > 1 and all(as_quoted in written for as_quoted in quoted))

    def _refusal(self, place: str, lines: int) -> InputError:
        other_way = "quote every cell of the row" if self._columns > 1 else "save the table as JSON lines"
        return InputError(
            f"{place}: a quote opens a cell that runs over {lines} lines, which look like rows. If they are rows, put "
            f'that cell in quotes and double its own, as in """Hello". If they are one cell, {other_way}.'
        )
