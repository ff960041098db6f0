"""Reading labelled rows as people save them, and choosing a head for their labels."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.batching.batches import collate
from treadle.data.batching.scored import scored_row
from treadle.data.labelled.labels import Labels, Use, head_for
from treadle.data.labelled.reading import LabelledItems, as_cell
from treadle.data.sources.locating import locate
from treadle.errors import InputError
from treadle.recipe.schema import Source


@pytest.fixture
def read(tmp_path):
    def rows(content, columns=(), **options):
        file = tmp_path / ("rows.csv" if isinstance(content, str) else "rows.jsonl")
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        (source,) = locate([Source(path=str(file), columns=dict(columns))], "train")
        return [
            (item.text if hasattr(item, "text") else [turn.content for turn in item.turns], cell)
            for item, cell, _ in LabelledItems(source).labelled(**options)
        ]

    return rows


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("\ufeffTickets\n\nID;Text;Category\n1; my lamp ;Late  delivery \n;;\n", {}, ("my lamp", "Late delivery")),
        ("complaint,label\nmy lamp,2\n", {}, ("my lamp", "2")),
        ("note,agent,team\nmy lamp,Ana,billing\n", {"text": "Note", "label": "team"}, ("my lamp", "billing")),
        ("subject,complaint,label\nLamp,It broke,a\n", {}, ("Lamp\n\nIt broke", "a")),
        ("subject,body,tags\nLamp,It broke,\"['a', 'b']\"\n", {}, ("Lamp\n\nIt broke", ("a", "b"))),
        ({"premise": "a", "hypothesis": "b", "label": 1.0, "topic": "x"}, {}, ("a\n\nb", "1")),
        ({"question": "a", "answer": "billing"}, {}, ("a", "billing")),
        ({"question": "a", "answer": "b", "label": False}, {}, (["a", "b"], "false")),
        ({"messages": [{"role": "user", "content": "a"}], "score": 0.5}, {}, (["a"], "0.5")),
        ({"prompt": [{"role": "user", "content": "a"}], "label": "x"}, {}, (["a"], "x")),
    ],
    ids=str,
)
def test_a_row_gives_its_text_and_label(content, columns, expected, read):
    assert read(content, columns) == [expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,team\na,b\n", "line 2: the row has text, team, and no label"),
        ("text,category,sentiment\na,b,c\n", "either category or sentiment"),
        ("note,agent,label\na,b,c\n", "which is the text is unclear"),
        ({"text": "a", "label": {"name": "b"}}, "a label must be"),
        ({"text": "a", "label": "b", "image": "c.png"}, "data.ignore_fields=image"),
    ],
    ids=str,
)
def test_a_doubt_is_refused(content, message, read):
    with pytest.raises(InputError, match=message):
        read(content)


def checked_head(values, kind="auto"):
    uses = {cell: Use(rows, "line 1") for cell, rows in Counter(as_cell(each, "") for each in values).items()}
    Labels(head := head_for(uses, kind, None)).check(uses, is_held_out=False)
    return head


@pytest.mark.parametrize(
    ("values", "kind", "labels"),
    [
        (["Billing", "billing ", "Billing", "\uff42illing.", "late  Delivery"], "single", ("Billing", "late Delivery")),
        ([10, 2, "2.0", 2, 1], "single", ("1", "2", "10")),
        (["Home, garden", "Toys"], "single", ("Home, garden", "Toys")),
        ([["a"], ["b"]], "single", ("a", "b")),
        (["a; b", "a", "b", ""], "multi", ("a", "b")),
        ([["b", "a"], []], "multi", ("a", "b")),
        ([[0, 1, 1], [1.0, 0, 0]], "multi", ("LABEL_0", "LABEL_1", "LABEL_2")),
        ([1, "2.5", -3], "number", ("value",)),
    ],
    ids=str,
)
def test_the_labels_choose_the_head(values, kind, labels):
    assert checked_head(values) == (kind, labels)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (range(30), "classes or amounts"),
        (["4,5", "3"], "one number or several labels"),
        ([0.5, 1.5, "n/a"], "'n/a' is no number"),
        (["a", "b", ""], "the label is missing"),
        (["a", "A"], "needs two or more"),
    ],
    ids=str,
)
def test_labels_that_are_unclear_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        checked_head(values)


@given(st.lists(st.sets(st.sampled_from("abcd")), min_size=1), st.sampled_from([", ", ";", " | ", None]))
def test_several_labels_are_the_same_however_they_are_written(rows, separator):
    cells = [as_cell(separator.join(row).upper() if separator else sorted(row), "") for row in rows]
    targets = Labels(checked_head([list("abcd")])).targets(cells)
    assert targets.tolist() == [[name in row for name in "abcd"] for row in rows]


@given(st.lists(st.lists(st.lists(st.integers(0, 3), min_size=1), min_size=1, max_size=2), min_size=1))
def test_each_example_of_a_batch_is_scored_at_its_last_token_that_is_no_padding(groups):
    batch = collate([scored_row("", list(map(np.array, group)), 0, [{}] * len(group)) for group in groups])
    examples = [ids for group in groups for ids in group]
    last = [max((at for at, token in enumerate(ids) if token), default=0) for ids in examples]
    assert batch.position_ids[batch.target_index].tolist() == last
    assert batch.input_ids[batch.target_index].tolist() == [ids[at] for ids, at in zip(examples, last, strict=True)]
    assert batch.group_sizes == tuple(map(len, groups))
