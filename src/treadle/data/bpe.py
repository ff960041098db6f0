"""Training a byte-level BPE tokenizer on a seeded sample, of bounded size, of the training split."""

import heapq
import logging
import random
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from treadle.data.chat.tokenizer import load_tokenizer
from treadle.data.formats.shapes import Chat, Items, Tokens
from treadle.data.held_out import training_shares
from treadle.data.sources.locating import Located, locate
from treadle.data.sources.passages import passages, split_passages
from treadle.data.sources.splits import WHOLE, Shares, split_points
from treadle.data.store.encoding import cache_of, content_key
from treadle.errors import InputError
from treadle.files import build_once, digest
from treadle.recipe.schema import Data

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
END_OF_TEXT = "<|endoftext|>"
BPE_SAMPLE_CHARS = 32 << 20


def trained_tokenizer(data: Data, vocab_size: int, seed: int, sources: list[Located] | None = None) -> Any:
    """Train a BPE tokenizer on `data.train`, or load it from the cache.

    `sources` are the training sources, if the caller has located them already.
    """
    sources, shares, cache = sources or locate(data.train, "train"), training_shares(data), cache_of(data)
    _require_text(sources)

    def build(folder: Path) -> None:
        log.info("Training a tokenizer of %s tokens", f"{vocab_size:,}")
        sample = _sample((text for source in sources for text in _training_text(source, shares)), seed)
        _train(sample, vocab_size).save_pretrained(folder)

    key = digest(FORMAT_VERSION, [content_key(source, cache) for source in sources], shares, vocab_size, seed)
    files = [file for source in sources for file in source.files]
    return load_tokenizer(build_once(cache / "tokenizers" / key, build, derived_from=files))


def training_characters(data: Data, sources: list[Located], enough: int) -> float:
    """Return about how many characters the training split has. Counting stops once there are `enough`."""
    _require_text(sources)
    shares, count = training_shares(data), 0.0
    for text in (text for source in sources for text in _training_text(source, WHOLE)):
        if (count := count + len(text) * shares[0] / sum(shares)) >= enough:
            break
    return count


def _require_text(sources: list[Located]) -> None:
    if ids := next((source for source in sources if source.container == "megatron"), None):
        raise _needs_tokenizer(ids)


def _needs_tokenizer(source: Located) -> InputError:
    return InputError(f"{source} holds token ids. Set tokenizer.path to the tokenizer that made them.")


def _training_text(source: Located, shares: Shares) -> Iterator[str]:
    if source.container == "text":
        yield from (part.text for part in takewhile(lambda part: part.split == 0, split_passages(source, shares)))
        return
    count = None if shares == WHOLE else split_points(sum(1 for _ in Items(source)), shares, f"Rows in {source}")[1]
    for item in islice(Items(source), count):
        if isinstance(item, Tokens):
            raise _needs_tokenizer(source)
        for text in [turn.content for turn in item.turns] if isinstance(item, Chat) else [item.text]:
            yield from (part.text for part in passages([text], item.place))


def _train(texts: list[str], vocab_size: int) -> Any:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    if backend.get_vocab_size() < vocab_size:
        log.warning("The text only supports %d tokens, and not %d.", backend.get_vocab_size(), vocab_size)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TEXT, model_input_names=["input_ids", "attention_mask"]
    )


def _sample(texts: Iterable[str], seed: int) -> list[str]:
    """Draw a uniform sample of bounded size in one pass: each text gets a random number, and the highest stay."""
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    size = 0
    for text in texts:
        heapq.heappush(kept, (draw(), text))
        size += len(text) + 100  # the heap's own cost, which matters for very short texts
        while size > BPE_SAMPLE_CHARS and len(kept) > 1:
            size -= len(heapq.heappop(kept)[1]) + 100
    return [text for _, text in kept]
