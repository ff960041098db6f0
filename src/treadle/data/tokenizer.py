"""Loading a tokenizer, training a byte-level BPE, and how much text each token stands for."""

import heapq
import logging
import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from treadle.errors import InputError, first_line

log = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
BPE_SAMPLE_CHARS = 32 << 20


def load_tokenizer(path: str | Path, trust_remote_code: bool = False) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers raises a dozen kinds for a folder that it can't use
        raise InputError(f"Can't load a tokenizer from {path}: {first_line(error)} Check tokenizer.path.") from None
    # Given a config and no tokenizer files, transformers 5 returns a tokenizer of special tokens alone.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise InputError(f"{path} has no tokenizer that the `tokenizers` library can run. Set tokenizer.path.")
    return tokenizer


def read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Can't read tokenizer.chat_template, {path}: {error}. It takes a Jinja file.") from None


def train_bpe(texts: Iterable[str], vocab_size: int, seed: int) -> Any:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_sample(texts, seed), trainer)
    if backend.get_vocab_size() < vocab_size:
        log.warning("The text only supports %d tokens, of the %d asked for.", backend.get_vocab_size(), vocab_size)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TEXT, model_input_names=["input_ids", "attention_mask"]
    )


def token_bytes(tokenizer: Any) -> np.ndarray:
    """UTF-8 bytes by token id. Special tokens stand for none, as does the last entry, for ids past the vocabulary."""
    vocabulary = tokenizer.get_vocab()
    byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)
    sizes = np.zeros(max(vocabulary.values()) + 2, np.int32)
    for token, index in vocabulary.items():
        if byte_level:  # one character for each byte
            sizes[index] = len(token)
        else:
            sizes[index] = 1 if re.fullmatch("<0x..>", token) else len(token.replace("▁", " ").encode())
    for index, token in tokenizer.added_tokens_decoder.items():
        sizes[index] = 0 if token.special else len(token.content.encode())
    return sizes


def _sample(texts: Iterable[str], seed: int) -> list[str]:
    """A uniform sample of bounded size, in one pass: each text draws a number, and the highest stay."""
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    size = 0
    for text in texts:
        heapq.heappush(kept, (draw(), text))
        size += len(text) + 100  # the heap's own cost, which matters for very short texts
        while size > BPE_SAMPLE_CHARS and len(kept) > 1:
            size -= len(heapq.heappop(kept)[1]) + 100
    return [text for _, text in kept]
