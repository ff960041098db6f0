"""Loading a tokenizer, and how much text each token stands for."""

import json
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, TokenizersBackend
from transformers.utils import cached_file

from treadle.checkpoint.metadata import METADATA
from treadle.data.template import BUNDLED
from treadle.errors import InputError, first_line
from treadle.recipe.parsing import read_mapping

log = logging.getLogger(__name__)


def load_tokenizer(path: str | Path, trust_remote_code: bool = False) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        if type(tokenizer) is not TokenizersBackend and _was_saved_as_plain(str(path)):
            # For qwen2 and some others, transformers 5.27 puts the architecture's splitting in place of the stored one.
            log.warning("AutoTokenizer would misread the tokenizer of %s. Open it with TokenizersBackend.", path)
            tokenizer = TokenizersBackend.from_pretrained(path)
    except Exception as error:  # transformers raises a dozen kinds for a folder that it can't use
        raise InputError(f"Can't load a tokenizer from {path}: {first_line(error)} Check tokenizer.path.") from None
    # Given a config and no tokenizer files, transformers 5 returns a tokenizer of special tokens alone.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise InputError(f"{path} has no tokenizer that the `tokenizers` library can run. Set tokenizer.path.")
    if not tokenizer.chat_template and (file := _file_of(str(path), "chat_template.json")):  # a processor's
        tokenizer.chat_template = read_mapping(file).get("chat_template")
    return tokenizer


def _file_of(path: str, name: str) -> Path | None:
    try:
        return Path(cached_file(path, name))
    except (OSError, TypeError):
        return None


def _was_saved_as_plain(path: str) -> bool:
    """By treadle."""
    settings = _file_of(path, METADATA) and _file_of(path, "tokenizer_config.json")
    plain = ("TokenizersBackend", "PreTrainedTokenizerFast")
    return settings is not None and json.loads(settings.read_bytes()).get("tokenizer_class") in plain


def read_template(path: str) -> str:
    if path in BUNDLED:
        return BUNDLED[path]
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Can't read tokenizer.chat_template, {path}: {error}. It takes a Jinja file, {' or '.join(BUNDLED)}."
        ) from None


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


def stop_ids(model: Any, tokenizer: Any, stop_tokens: list[str]) -> list[int]:
    known = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ids = [*map(tokenizer.get_added_vocab().get, stop_tokens), tokenizer.eos_token_id]
    return [
        index for index in dict.fromkeys(ids + (known if isinstance(known, list) else [known])) if index is not None
    ]


def hidden_tokens(tokenizer: Any, added_by_user: Collection[str]) -> dict[int, str]:
    """The special tokens that are no part of a reply's text. Those that a user added are, as are reasoning's tags."""
    tokens = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return {index: text for index, text in tokens.items() if text not in (*added_by_user, "<think>", "</think>")}
