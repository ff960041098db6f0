import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.data.templates import corpus_of
from tests.support import helpers
from treadle.data.bpe import trained_tokenizer
from treadle.data.chat.tokenizer import token_bytes
from treadle.recipe.schema import Data


def streams(path, tokenizer, split=(1, 0, 0)):
    corpus = corpus_of(Data(train=path, split=split), tokenizer, 8)
    return [part.rows(False, True).tokens.tolist() for parts in corpus.parts.values() for part in parts]


def sentencepiece_style(text):
    """Adds BOS, and a space before the first word."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(
        text.splitlines(True), trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_long_text_gets_the_ids_of_one_call(kind, tmp_path):
    draw = random.Random(0)
    text = "".join(helpers.sentence(draw, 12) + draw.choice([" ", ".\n", "\n\n", "  "]) for _ in range(40_000))
    tokenizer = helpers.make_tokenizer() if kind == "byte-level" else sentencepiece_style(text)
    (tmp_path / "long.txt").write_text(text)
    assert streams(tmp_path / "long.txt", tokenizer) == [[*tokenizer.encode(text), tokenizer.eos_token_id]]


def test_text_splits_by_position_however_it_was_saved(text, tmp_path):
    tokenizer, content = helpers.make_tokenizer(), text.read_text()
    parts = streams(text, tokenizer, (80, 10, 10))
    first, second = round(0.8 * len(content)), round(0.9 * len(content))
    assert tokenizer.batch_decode(parts, skip_special_tokens=True) == [
        content[:first],
        content[first:second],
        content[second:],
    ]
    (tmp_path / "WINDOWS.TXT").write_text(content, encoding="utf-8-sig", newline="\r\n")
    assert streams(tmp_path / "WINDOWS.TXT", tokenizer, (80, 10, 10)) == parts


def test_the_tokenizer_never_sees_held_out_text(tmp_path):
    (tmp_path / "two.txt").write_text("aaa " * 500 + "zzz " * 500)
    vocabulary = trained_tokenizer(Data(train=tmp_path / "two.txt", split=(1, 1, 0)), 300, 0).get_vocab()
    assert "aaa" in vocabulary and not any("zz" in token for token in vocabulary)


def test_token_bytes_add_up_to_the_text():
    tokenizer, text = helpers.make_tokenizer(), "naïve 布 and 🧵 wool\n"
    assert token_bytes(tokenizer)[np.array(tokenizer.encode(text + "<|im_end|>"))].sum() == len(text.encode())
