import pytest

from treadle.data.formats.episode_rows import EnvironmentItems, columns_read
from treadle.data.sources.locating import locate
from treadle.recipe.schema import Source


@pytest.mark.parametrize(
    "text",
    [
        "secret,level\n41,a\n7,b\n",
        "\ufeffMy games\r\n\r\nSecret;Level\r\n41;a\r\n;\r\n7;b\r\n",
        "Games\nsecret\n41\n7\n",
    ],
)
def test_a_table_without_prompts_is_known_by_the_columns_that_are_read(text, tmp_path):
    (file := tmp_path / "games.csv").write_text(text, newline="")
    items = EnvironmentItems(*locate([Source(path=file)], "train"), needs_answers=False, reads=["secret"])
    rows = [(chat.turns[0].content, columns_read(items.fields, ["secret"])) for chat in items]
    assert rows == [("", {"secret": "41"}), ("", {"secret": "7"})]
