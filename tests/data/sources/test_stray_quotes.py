"""Two stray quotes in a table never join its rows unseen, and cells that are quoted on purpose are read."""

import csv
import io
import random
from dataclasses import replace

import pytest

from tests.data.reading import chats, said, saved
from treadle import InputError

SEPARATORS = {"tsv": "\t", "csv": ","}


def written(rows, container, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=SEPARATORS[container], lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def typed(rows, container):
    return "".join(SEPARATORS[container].join(row) + "\n" for row in rows)


@pytest.mark.parametrize("container", SEPARATORS)
@pytest.mark.parametrize("seed", range(20))
def test_two_stray_quotes_are_refused_at_the_first_and_the_remedy_works(seed, container, tmp_path):
    draw, rows = random.Random(seed), [[f"question {number}", f"answer {number}"] for number in range(100)]
    first = draw.randrange(50)
    last = first + draw.choice([1, 2, 49])
    column = draw.randrange(2)
    rows[first][column] = '"' + rows[first][column]
    rows[last][draw.randrange(2)] += '"'
    table = [["question", "answer"], *rows]
    with pytest.raises(InputError, match=rf"rows.{container}, line {first + 2}: .* runs over {last - first + 1} lines"):
        chats(saved(tmp_path, typed(table, container), container))
    assert [said(chat) for chat in chats(saved(tmp_path, written(table, container), container))] == rows


def test_stray_quotes_in_one_column_or_beside_real_ones(tmp_path):
    lines = [f"line {number}" for number in range(100)]
    lines[20], lines[70] = '"Hello', 'It is 5"'
    with pytest.raises(InputError, match=r"line 22: .* 51 lines"):
        chats(saved(tmp_path, "\n".join(["text", *lines]), "tsv"))
    with pytest.raises(InputError, match=r"line 23: .* 51 lines"):
        chats(saved(tmp_path, "\n".join(["question,answer", 'a,"b, c"', *(f"q,{line}" for line in lines)]), "csv"))


@pytest.mark.parametrize(
    ("container", "answers"),
    [
        ("csv", ["Dear Ann\nYes, gladly"]),
        ("csv", ["It costs\n1,200 crowns", "red, blue"]),
        ("csv", ['Say "this":\na,b']),
        ("tsv", ["def spin():\n\treturn 1"]),
        ("tsv", ["One line\nand another\n\nand a last"]),
    ],
)
def test_cells_of_several_lines_are_read(container, answers, tmp_path):
    rows = [["Well?", answer] for answer in answers]
    source = saved(tmp_path, written([["question", "answer"], *rows], container), container)
    assert [said(chat) for chat in chats(source)] == rows


def test_two_stray_quotes_in_one_row(tmp_path):
    with pytest.raises(InputError, match="line 3: two quotes join cells"):
        chats(saved(tmp_path, 'question\tanswer\na\tb\n"Hello\tIt is 5"\n', "tsv"), needs_answers=False)


def test_documents_of_several_lines_are_read(tmp_path):
    texts = ["a short one"] * 20 + ["\n".join(["a line of verse"] * 8)] * 2
    assert [row.text for row in chats(saved(tmp_path, written([["text"], *zip(texts)], "csv"), "csv"))] == texts


def test_a_cell_that_looks_like_rows_is_read_if_every_cell_is_quoted(tmp_path):
    table = [["question", "answer"], ["Which dyes?", "These:\nwoad\tblue\nweld\tyellow"]]
    with pytest.raises(InputError, match="quote every cell of the row"):
        chats(saved(tmp_path, written(table, "tsv"), "tsv"))
    assert said(chats(saved(tmp_path, written(table, "tsv", quoting=csv.QUOTE_ALL), "tsv"))[0]) == table[1]


def test_a_limit_on_rows_changes_no_verdict_on_the_rows_within_it(tmp_path):
    def first(rows, table):
        return [said(chat) for chat in chats(replace(saved(tmp_path, table, "csv"), rows=rows))]

    table = 'question,answer\nwarp,red\nweft,"blue\nreed,5"\nloom,old\nwool,new\n'
    for rows in (2, 4, 5):
        with pytest.raises(InputError, match=r"line 3: .* runs over 2 lines"):
            first(rows, table)
    assert first(1, table) == [["warp", "red"]]
    assert first(2, table + 'dye,"red, blue"\n') == [["warp", "red"], ["weft", "blue\nreed,5"]]
