"""Rows with pictures as people have them, and pictures as people save them."""

import base64
import csv
import http.server
import json
import shutil
import struct
import threading
import zlib
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import treadle
from tests.support import helpers, seeing
from tests.support.seeing import asking, saying
from treadle.data.sources.fields import as_json_text
from treadle.model.vision.layout import Placed, Stretch, layout_of
from treadle.pictures.decoding import Picture, decoded

PIXELS = seeing.picture(0)
PNG, URL = seeing.png(PIXELS), seeing.data_url(PIXELS)
ASKED = {"question": "the loom", "answer": "red"}
REPLY = {"role": "assistant", "content": "red"}


@pytest.fixture
def shown(seeing_model, tmp_path):
    """Returns the ids, targets and pixels of the examples of some rows or of a source, with `a.png` beside them."""
    PIXELS.save(tmp_path / "a.png")
    seeing.picture(1, (24, 40)).save(tmp_path / "b.png")

    def examples(rows, command="finetune", **changes):
        source = helpers.write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        keys = {"model.path": seeing_model("qwen3_vl"), "data.train": source, "data.split": [1, 0, 0]}
        found = treadle.inspect(helpers.recipe(command, keys, changes), examples=9)["examples"]
        found = [
            side for each in found for side in ([each["chosen"], each["rejected"]] if "chosen" in each else [each])
        ]
        return [
            (each["input_ids"], each["is_target"], [p["digest"] for p in each.get("pictures", ())]) for each in found
        ]

    return examples


def user(*parts):
    return {"role": "user", "content": [*parts, {"type": "text", "text": "the loom"}]}


FORMS = {
    "a column": {"image": "a.png"} | ASKED,
    "a list, in capitals": {"Images": ["a.png"]} | ASKED,
    "TRL": {"images": ["a.png"], "messages": [user({"type": "image", "text": None}), REPLY]},
    "TRL, without parts": {"image": "a.png", "prompt": [user()], "completion": [REPLY]},
    "LLaMA-Factory": {"images": ["a.png"], "messages": [{"role": "user", "content": "<image>the loom"}, REPLY]},
    "LLaVA": {
        "id": 7,
        "image": "a.png",
        "conversations": [{"from": "human", "value": "<image>\nthe loom"}, {"from": "gpt", "value": "red"}],
    },
    "Alpaca": {"images": ["./a.png"], "instruction": "the loom", "input": "", "output": "red"},
    "OpenAI": {"messages": [user({"type": "image_url", "image_url": {"url": URL, "detail": "high"}}), REPLY]},
    "OpenAI's Responses": {"messages": [user({"type": "input_image", "image_url": URL}), REPLY]},
    "Anthropic": {
        "messages": [
            user({"type": "image", "source": {"type": "base64", "data": base64.b64encode(PNG).decode()}}),
            REPLY,
        ]
    },
    "transformers": {"messages": [user({"type": "image", "path": "a.png"}), REPLY]},
    "bare Base64": {"image": base64.b64encode(PNG).decode()} | ASKED,
    "ms-swift": {"images": [{"bytes": None, "path": "a.png"}]} | ASKED,
    "Windows": {"image_path": ".\\a.png"} | ASKED,
    "with its origin": {"image": "a.png", "image_url": "https://example.invalid/a.png"} | ASKED,
    "any other name": {"Photo": "a.png", "thumbnail": "https://example.invalid/a.png"} | ASKED,
    "a name with a space": {"Image Path": "a.png"} | ASKED,
    "a data URL of any name": {"receipt": URL} | ASKED,
    "numbered columns": {"image_1": "a.png", "image_2": None} | ASKED,
}


@pytest.fixture
def clean(shown, seeing_model, tmp_path):
    """The example of `ASKED` about `a.png`, whose ids are those of the model's own processor."""
    chat = [asking("the loom", "a.png"), saying("red")]
    (example,) = shown([{"messages": chat}])
    expected = seeing.plain_inputs(seeing.plain_processor(seeing_model("qwen3_vl")), chat, tmp_path)["input_ids"]
    assert example[0] == expected[0].tolist() and 2 <= sum(example[1]) <= 4
    return [example]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_row_gives_the_same_example(form, shown, clean):
    assert shown([FORMS[form]]) == clean


def test_tables_folders_and_other_roots(shown, clean, tmp_path):
    with (table := tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Looms"], [], ["Photo", "Question", "Answer"], ["a.png", "the loom", "red"]]
        )
    assert shown({"path": table, "columns": {"image": "photo"}}) == clean
    cells = [{"image": {"bytes": PNG, "path": "gone.png"}} | ASKED]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), tmp_path / "rows.parquet")
    assert shown(tmp_path / "rows.parquet") == clean
    (folder := tmp_path / "set/train").mkdir(parents=True)
    PIXELS.save(folder / "c.png")
    helpers.write_jsonl(folder / "metadata.jsonl", [{"file_name": "c.png"} | ASKED])
    assert shown(tmp_path / "set") == clean
    assert shown([{"image": "c.png"} | ASKED], **{"data.image_root": folder}) == clean


def test_the_same_rows_in_another_folder_name_other_pictures(shown, clean, tmp_path):
    first = shown([FORMS["a column"]])
    (other := tmp_path / "other").mkdir()
    seeing.picture(5).save(other / "a.png")
    assert first == clean != shown(shutil.copy(tmp_path / "rows.jsonl", other))


def test_a_caption_is_the_reply_to_its_picture(shown, tmp_path):
    expected = shown([{"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}, REPLY]}])
    assert shown([{"image": "a.png", "text": "red"}]) == shown([{"image": "a.png", "caption": "red"}]) == expected
    (folder := tmp_path / "captioned").mkdir()
    PIXELS.save(folder / "c.png")
    (folder / "c.txt").write_text("red\n")
    assert shown(folder) == expected


def test_several_pictures_keep_their_order_and_places(shown):
    later = [asking("the loom", "b.png"), REPLY, asking("wool", "a.png"), REPLY]
    tagged = [{"role": "user", "content": "<image>the loom"}, REPLY, {"role": "user", "content": "<image>wool"}, REPLY]
    assert shown([{"messages": later}]) == shown([{"messages": tagged, "images": ["b.png", "a.png"]}])
    assert shown([{"messages": later}]) != shown([{"messages": tagged, "images": ["a.png", "b.png"]}])


def test_both_sides_of_a_pair_have_the_picture(shown, clean):
    listed = {"images": ["a.png"], "prompt": [user({"type": "image"})], "chosen": [REPLY], "rejected": [saying("no")]}
    plain = {"image": "a.png", "prompt": "the loom", "chosen": "red", "rejected": "no"}
    chosen, rejected = shown([listed], "dpo")
    assert [chosen] == clean and rejected[2] == chosen[2] and shown([plain], "dpo") == [chosen, rejected]


def test_rows_from_python(look, album, tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(album)
    rows, outputs = [{"image": f"{number}.png"} | ASKED for number in range(12)], []
    for data in (rows, datasets.Dataset.from_list([row | {"image": Image.open(row["image"])} for row in rows])):
        outputs.append(
            look({"data.train": [], "output": tmp_path / str(len(outputs)), "train.steps": 2}, train_data=data).output
        )
    helpers.assert_identical_runs(*outputs)


def test_no_token_of_a_picture_is_a_target_or_is_cut(shown, seeing_model):
    image_id = json.loads((seeing_model("qwen3_vl") / "config.json").read_text())["image_token_id"]
    rows = [{"messages": [asking("the loom"), REPLY, asking("wool", "a.png"), REPLY]}, ASKED]
    (ids, is_target, _), _ = shown(rows, **{"data.loss_on": "all"})
    places = np.flatnonzero(np.equal(ids, image_id))
    assert np.flatnonzero(np.logical_not(is_target)).tolist() == [0, *places]
    assert len(shown(rows, **{"data.seq_len": int(places[-1]) + 1})) == 2
    assert [each[2] for each in shown(rows, **{"data.seq_len": int(places[-1])})] == [[]]


def test_remote_pictures_are_fetched_once_and_only_on_request(shown, clean, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, fetching = f"http://127.0.0.1:{server.server_port}", {"data.fetch_images": True}
        with pytest.raises(treadle.InputError, match=r"line 1: .* add data\.fetch_images=true"):
            shown([{"image": f"{url}/a.png"} | ASKED])
        assert not asked
        assert shown([{"image": f"{url}/a.png"} | ASKED] * 2, **fetching) == clean * 2 and asked == ["/a.png"]
        for name, message in {"none.png": "can't be fetched", "rows.jsonl": "gives no picture"}.items():
            with pytest.raises(treadle.InputError, match=message):
                shown([{"image": f"{url}/{name}"} | ASKED], **fetching)
        server.shutdown()


def turned(orientation):
    undo = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    return lambda image, file: image.transpose(Image.Transpose[undo]).save(file, "PNG", exif=exif)


def with_hidden_black(image, file):
    """Where the picture is white, it is stored as transparent black."""
    pixels = np.array(image.convert("RGBA"))
    pixels[(pixels[..., :3] == 255).all(-1)] = 0
    Image.fromarray(pixels).save(file, "PNG")


SAVERS = {
    **{f"EXIF {orientation}": turned(orientation) for orientation in (2, 3, 5, 6, 8)},
    "alpha": with_hidden_black,
    "grey with alpha": lambda image, file: image.convert("LA").save(file, "PNG"),
    "a palette": lambda image, file: image.quantize(16).save(file, "PNG"),
    "GIF": lambda image, file: image.quantize(16).save(file, "GIF"),
    "16 bits": lambda image, file: Image.fromarray(np.asarray(image.convert("L")) * np.uint16(257)).save(file, "PNG"),
    "16 bits, big-endian": lambda image, file: Image.fromarray(
        (np.asarray(image.convert("L")) * np.uint16(257)).astype(">u2")
    ).save(file, "TIFF"),
    "CMYK": lambda image, file: image.convert("CMYK").save(file, "TIFF"),
    "WebP": lambda image, file: image.save(file, "WEBP", lossless=True),
    "BMP": lambda image, file: image.save(file, "BMP"),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_pictures_as_people_save_them_give_the_clean_pixels(saver, tmp_path):
    image = PIXELS.convert("L").convert("RGB") if "16" in saver or "grey" in saver else PIXELS.copy()
    image.paste("white", (0, 0, 9, 7))
    SAVERS[saver](image, file := tmp_path / "picture.jpg")  # The name says nothing.
    assert np.array_equal(decoded(str(file)), image)


def test_a_jpeg_in_cmyk_has_its_colours(tmp_path):
    PIXELS.convert("CMYK").save(file := tmp_path / "print.jpg", quality=100)
    assert np.abs(np.asarray(decoded(str(file)), int) - np.asarray(PIXELS)).max() <= 3


def huge_png():
    header = struct.pack(">IIBBBBB", 13_000, 10_000, 8, 2, 0, 0, 0)
    return PNG[:16] + header + struct.pack(">I", zlib.crc32(b"IHDR" + header)) + PNG[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "does not exist"),
        (lambda file: file.mkdir(), "does not exist"),
        (lambda file: file.write_bytes(b""), "is broken"),
        (
            lambda file: file.write_bytes(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"),
            "is broken, or is not PNG",
        ),
        (lambda file: file.write_bytes(PNG[:-40]), "can't be read"),
        (lambda file: file.write_bytes(huge_png()), "over 128,000,000 pixels"),
        (lambda file: PIXELS.save(file, "TIFF", save_all=True, append_images=[PIXELS]), "several frames or pages"),
    ],
)
def test_a_bad_file_is_named_with_its_row(write, message, shown, tmp_path):
    write(tmp_path / "bad.png")
    with pytest.raises(treadle.InputError, match=rf"rows\.jsonl, line 2: the picture {tmp_path}/bad\.png .*{message}"):
        shown([{"image": "a.png"} | ASKED, {"image": "bad.png"} | ASKED, {"image": "later.png"} | ASKED])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"images": ["a.png", "b.png"], "question": "<image>", "answer": "red"},
            "lists 2 pictures, and its chat has 1",
        ),
        ({"messages": [user({"type": "image"}), REPLY]}, "lists 0 pictures"),
        ({"image": None, "question": "<image>the loom", "answer": "red"}, "lists 0 pictures"),
        ({"messages": [user(), asking("red", "a.png") | {"role": "assistant"}]}, "a reply has a picture"),
        ({"image": 7} | ASKED, "must be a path"),
        ({"image": "a.png", "question": "<|image_pad|>", "answer": "red"}, "spells the model's own token"),
        ({"image": seeing.data_url(Image.new("RGB", (900, 2)))} | ASKED, "refuses a picture of 900 by 2"),
    ],
)
def test_a_bad_row_is_named(row, message, shown):
    with pytest.raises(treadle.InputError, match=f"line 1: .*{message}"):
        shown([row])


def test_a_column_of_pictures_can_be_ignored(shown):
    assert shown([{"image": "none.png"} | ASKED], **{"data.ignore_fields": "image"}) == shown([ASKED])


def test_private_pictures_make_a_private_run(look, tmp_path, monkeypatch):
    from treadle.privacy import Readers

    (private := tmp_path / "private").mkdir()
    rows = [{"image": f"private/{name}"} | ASKED for name in seeing.write_pictures(private)]
    (private / "5.png").chmod(0o600)
    # Pytest's own folders are closed to others, which would hide the difference.
    monkeypatch.setattr(Readers, "of", lambda files: Readers(all(file.stat().st_mode & 0o004 for file in files)))
    output = look({"data.train": helpers.write_jsonl(tmp_path / "rows.jsonl", rows), "train.steps": 1}).output
    assert output.stat().st_mode & 0o077 == 0


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)), max_size=3), st.data())
def test_any_division_into_stretches_gives_the_positions_of_the_whole(pictures, data):
    """Each picture is some tokens of text and then a grid. The expected positions are counted one token at a time."""
    placed, expected, position = [], [], 0
    for number, (text, rows, columns) in enumerate(pictures):
        expected += [(position + at,) * 3 for at in range(text)]
        position, axes = (
            position + text,
            np.array([(0, row, column) for row in range(rows) for column in range(columns)]),
        )
        picture = Picture(str(number), 1, 1, len(axes), "")
        placed.append(Placed(picture, len(expected) + np.arange(len(axes)), axes.T))
        expected += map(tuple, position + axes)
        position += max(rows, columns)
    expected += [(position,) * 3, (position + 1,) * 3]
    cuts = sorted({0, len(expected), *data.draw(st.lists(st.integers(0, len(expected))))})
    stretches = [Stretch(placed, first, stop - first) for first, stop in pairwise(cuts)]
    positions = np.tile(
        np.concatenate([each.shift + each.first + np.arange(each.length) for each in stretches]), (3, 1)
    )
    if layout := layout_of(stretches):
        positions += layout.shifts
        assert layout.rows[layout.rows >= 0].tolist() == list(range(sum(each.picture.tokens for each in placed)))
    assert list(map(tuple, positions.T)) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"problem": "the loom", "solution": "red"}, "prompt: problem, completion: solution"),
        ({"query": "Total", "answer": "red"}, "prompt: query, completion: answer"),
        ({"ask": "the loom", "response": "red"}, "prompt: ask, completion: response"),
        ({"text": "loom", "answer": "red"}, "prompt: text, completion: answer"),
        ({"texts": [{"user": "the loom", "assistant": "red"}]}, "a picture and texts"),
        ({"text": "What is it?"}, "question or its caption"),
        ({"input_ids": [5, 6, 7]}, "a tokens row can't hold the picture"),
        ({"images": ["b.png"]} | ASKED, "both image and images"),
    ],
)
@pytest.mark.parametrize("command", ["finetune", "grpo"])
def test_no_question_or_picture_is_dropped(command, fields, message, shown):
    with pytest.raises(treadle.InputError, match=message):
        shown([{"image": "a.png"} | fields], command)


def test_the_remedies_for_unknown_questions(shown, clean, tmp_path):
    file = helpers.write_jsonl(tmp_path / "own.jsonl", [{"image": "a.png", "problem": "the loom", "solution": "red"}])
    assert shown({"path": file, "columns": {"prompt": "problem", "completion": "solution"}}) == clean
    with pytest.raises(treadle.InputError, match="a text row can't hold the picture"):
        shown({"path": file, "columns": {"text": "problem"}})
    noted = [{"image": "a.png", "note": "in the attic", "answer": "red"}]
    assert shown(noted, **{"data.ignore_fields": "note"}) == shown([{"image": "a.png", "caption": "red"}])
    both = shown([{"images": ["a.png", "b.png"]} | ASKED])
    assert shown([{"image": "a.png", "image2": "b.png"} | ASKED]) == both


def test_a_classifier_loses_no_picture_or_text_of_later_rows(shown):
    plain, pictured, both = {"text": "wool", "label": "x"}, {"image": "a.png", "label": "y"}, {"image": "a.png"}
    with pytest.raises(treadle.InputError, match="line 2: the row has a picture, and the first row has no field"):
        shown([plain, pictured], "classify")
    assert shown([pictured, both | plain], "classify")[1] == shown([both | plain, pictured], "classify")[0]
    with pytest.raises(treadle.InputError, match=r"columns: \{text: ocr\}"):
        shown([pictured | {"ocr": "red wool"}], "classify")


def test_a_stray_text_does_not_turn_a_folder_of_pictures_into_text(shown, tmp_path):
    (folder := tmp_path / "captioned").mkdir()
    PIXELS.save(folder / "c.png")
    for name in ("c", "orphan"):
        (folder / f"{name}.txt").write_text("red")
    with pytest.raises(treadle.InputError, match=r"orphan\.txt is the caption of none"):
        shown(folder)


def test_copied_pictures_come_back_however_often_they_are_deleted(shown, clean, tmp_path):
    for _ in range(4):
        assert shown([FORMS["bare Base64"]], **{"data.cache": tmp_path / "cache"}) == clean
        shutil.rmtree(tmp_path / "cache/pictures")


def test_python_values_that_are_no_pictures(look, album, tmp_path, monkeypatch):
    for value, message in [
        (b"hello", "holds a bytes"),
        (Image.new("F", (9, 9)), "floating"),
        (Image.new("I", (9, 9)), "32"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            look({"data.train": []}, train_data=[{"image": value} | ASKED])
    monkeypatch.chdir(tmp_path)  # The paths of a file still start beside it.
    assert look({"data.train": [], "data.valid": album / "rows.jsonl", "train.steps": 1}, train_data=[ASKED]).finished


def test_a_column_is_known_by_its_pictures(shown, clean, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"jpg": PNG} | ASKED]), tmp_path / "rows.parquet")
    assert shown(tmp_path / "rows.parquet") == clean
    rows = [{"scan": "", "note": "x"} | ASKED, {"scan": "", "note": "see c.png"} | ASKED, {"scan": "a.png"} | ASKED]
    assert [each[2] for each in shown(rows)] == [[], [], clean[0][2]]
    labelled = [{"image": "a.png", "label": "x"}, {"image": "b.png", "label": "y"}]
    renamed = [{"Photo": row["image"], "Label": row["label"]} for row in labelled]
    assert shown(renamed, "classify") == shown(labelled, "classify")
    for rows, message in [
        ([{"before": "a.png", "after": "b.png"} | ASKED], "both before and after hold pictures"),
        ([{"scan": "none.png"} | ASKED], r"none\.png does not exist.*data\.ignore_fields"),
        ([{"question": "<image>\nthe loom", "answer": "red"}], "lists 0 pictures"),
        (labelled, "Use `treadle classify`"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            shown(rows)
    assert shown([{"scan": "none.png"} | ASKED], **{"data.ignore_fields": "scan"}) == shown([ASKED])


def test_only_the_bytes_of_a_picture_are_kept_as_a_data_url():
    assert decoded(as_json_text(PNG)).tobytes() == decoded(URL).tobytes()
    for other in (b"", b"\x00\xff", b"P5 is a loom"):
        assert as_json_text(other) == str(other)
