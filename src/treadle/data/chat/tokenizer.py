"""Loading tokenizers and chat templates, measuring each token's bytes, and keeping special tokens out of a text."""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, TokenizersBackend
from transformers.utils import cached_file

from treadle.checkpoint.metadata import METADATA, ModelMetadata
from treadle.data.chat.template import BUNDLED
from treadle.data.chat.template_defaults import without_defaults
from treadle.errors import InputError, first_line
from treadle.recipe.parsing import read_mapping

log = logging.getLogger(__name__)

BREAK = "\N{ZERO WIDTH SPACE}"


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
    if not tokenizer.chat_template and (file := _file_of(str(path), "chat_template.json")):  # as processors save it
        tokenizer.chat_template = read_mapping(file).get("chat_template")
    return tokenizer


def with_plain_template(tokenizer: Any, metadata: ModelMetadata) -> Any:
    """Remove the defaults that `with_defaults` wrote into a tokenizer's chat template, and return the tokenizer.

    They are removed only if `metadata` has a chat format, which then holds the same defaults.
    """
    if tokenizer.chat_template and metadata.chat_format:
        tokenizer.chat_template = without_defaults(tokenizer.chat_template)
    return tokenizer


def with_pad_token(tokenizer: Any) -> Any:
    """Make the tokenizer pad on the right, with its EOS token if it has no pad token, and return it.

    transformers needs a pad token to find the scored token of each example in a batch.
    """
    if not (pad := tokenizer.pad_token or tokenizer.eos_token):
        raise InputError("A score head needs a tokenizer with a pad or an EOS token. Set tokenizer.path.")
    tokenizer.pad_token = pad
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return tokenizer


def _file_of(path: str, name: str) -> Path | None:
    try:
        return Path(cached_file(path, name))
    except (OSError, TypeError):
        return None


def _was_saved_as_plain(path: str) -> bool:
    """Return whether treadle saved this tokenizer, under a generic class that belongs to no architecture."""
    settings = _file_of(path, METADATA) and _file_of(path, "tokenizer_config.json")
    plain = ("TokenizersBackend", "PreTrainedTokenizerFast")
    return settings is not None and json.loads(settings.read_bytes()).get("tokenizer_class") in plain


def read_template(path: str) -> str:
    """Return the text of a chat template, given the name of a bundled one or the path of a Jinja file."""
    if path in BUNDLED:
        return BUNDLED[path]
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Can't read tokenizer.chat_template, {path}: {error}. It takes a Jinja file, {' or '.join(BUNDLED)}."
        ) from None


def token_bytes(tokenizer: Any) -> np.ndarray:
    """Return the number of UTF-8 bytes that each token id stands for.

    Special tokens count as 0. So does an extra last entry, which is for ids past the vocabulary.
    """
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


def token_starts(tokens: Iterable[str], *patterns: str) -> re.Pattern:
    """Return a pattern for the first character of each of these tokens, and of anything that `patterns` match.

    Tokens of one character are left out, as they can't be broken.
    """
    escaped = (re.escape(token) for token in map(str.strip, tokens) if token[1:])
    return re.compile(f"(?={'|'.join([*patterns, *escaped]) or '(?!)'}).", re.DOTALL)


def with_broken_tokens(text: str, starts: re.Pattern) -> str:
    """Return the text with an invisible character after each character that `starts` matches."""
    whole = text.encode(errors="replace").decode()  # A tokenizer refuses lone surrogates.
    return starts.sub(rf"\g<0>{BREAK}", whole)
