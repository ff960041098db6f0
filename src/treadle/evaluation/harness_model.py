"""A saved model behind the model interface of lm-evaluation-harness.

It tokenises and truncates in the same way as the harness's own `hf` model.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from treadle.data.batching.batches import collate
from treadle.data.batching.packing import in_order
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import read_turns
from treadle.data.formats.unread import Unread
from treadle.errors import InputError
from treadle.files import seed_for
from treadle.inference.generation import Generator
from treadle.inference.sampler import Request, Sampling
from treadle.inference.saved import Saved
from treadle.inference.scorer import MICRO_BATCH_TOKENS
from treadle.metrics.display import RowProgress
from treadle.model.heads.chunked_loss import MIN_CHUNK_ROWS
from treadle.model.loading.config import row_length
from treadle.recipe import Recipe
from treadle.types import IGNORE, Row, to_device

Input = tuple[int, ...]


class HarnessModel(TemplateLM):
    """A saved model that answers the harness's log-likelihood and generation requests."""

    def __init__(self, saved: Saved, settings: Recipe, chat: bool) -> None:
        """Prepare the model without loading its weights. With `chat`, prompts go through the chat template."""
        super().__init__()
        self._format, self._chat = saved.chat_format, chat
        self.tokenizer, self._name = saved.tokenizer, saved.path
        self.max_length = resolve_max_length(saved.config.get_text_config(), saved.tokenizer, default=2048)
        if settings.data.seq_len:
            self.max_length = row_length(settings, saved.config)
        self._generator = Generator(saved, settings, seq_len=self.max_length)
        self._generator.prompter.is_chat |= chat
        self.truncated, self.has_generated = 0, False

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Render a task's chat as the text of a prompt.

        `add_generation_prompt` is ignored. The harness turns it off when the last turn is the start of a reply, and the
        chat format detects that case by itself.
        """
        turns = [replace(turn, is_context=True) for turn in read_turns(chat_history, "A task's prompt", Unread())]
        return self._format.prompt(Chat("A task's prompt", turns, []))

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = False) -> list[float]:
        windows = [
            [(None, *make_disjoint_window(window)) for window in self._windows(request.args[0])] for request in requests
        ]
        scores = iter(self._loglikelihood_tokens([window for own in windows for window in own]))
        return [sum(next(scores)[0] for _ in own) for own in windows]

    def _windows(self, text: str) -> Iterator[tuple[list[int], list[int]]]:
        return get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1)

    def _loglikelihood_tokens(self, requests: list, **unused: Any) -> list[tuple[float, bool]]:
        """Return the log-probability of each request's continuation, and whether greedy decoding would produce it.

        Choices that are one token long share the same input, which is run only once. The inputs are sorted, so that
        those with a shared prefix are next to each other.
        """
        by_input: dict[Input, list[tuple[int, list[int]]]] = defaultdict(list)
        for number, (_, context, continuation) in enumerate(requests):
            if len(continuation) > self.max_length:
                raise InputError(f"A task's answer has {len(continuation)} tokens, over {self.max_length}.")
            self.truncated += len(ids := context + continuation) > self.max_length + 1
            by_input[tuple(ids[-self.max_length - 1 : -1])] += [(number, continuation)] if continuation else []
        results = [(0.0, True)] * len(requests)
        with closing(RowProgress(0, len(requests))) as tally:
            for inputs in self._micro_batches(sorted(filter(by_input.get, by_input))):
                for number, result in self._scored({each: by_input[each] for each in inputs}):
                    results[number] = result
                    tally.add(0)
        return results

    def _micro_batches(self, inputs: list[Input]) -> Iterator[list[Input]]:
        served = self._generator.served
        numbers = in_order(np.array(list(map(len, inputs))), MICRO_BATCH_TOKENS[served.device.type])
        if rows := self._generator.micro_batch if served.wrapped.packed else 1:
            numbers = np.arange(len(inputs)) // rows
        for _, members in groupby(range(len(inputs)), numbers.__getitem__):
            yield [inputs[number] for number in members]

    def _scored(self, by_input: dict[Input, list[tuple[int, list[int]]]]) -> Iterator[tuple[int, tuple[float, bool]]]:
        """Run one micro-batch, and yield each request's number with its log-probability and whether it is greedy."""
        served, rows, picks = self._generator.served, [], []
        counts = [max(len(continuation) for _, continuation in asked) for asked in by_input.values()]
        for (ids, asked), count, end in zip(by_input.items(), counts, accumulate(counts), strict=True):
            places = np.arange(len(ids))
            rows.append(Row("", np.array(ids), np.where(places < len(ids) - count, IGNORE, 0), places, (len(ids),)))
            picks += [pick for _, tokens in asked for pick in enumerate(tokens, end - len(tokens))]

        def read(logits_of: Any) -> Tensor:
            parts = []
            for targets, tokens in (
                part.T for part in to_device(torch.tensor(picks), served.device).split(MIN_CHUNK_ROWS)
            ):
                logprobs = logits_of(targets).float().log_softmax(-1)
                parts.append(torch.stack([logprobs.gather(1, tokens[:, None])[:, 0], logprobs.argmax(-1) == tokens], 1))
            return torch.cat(parts)

        with torch.no_grad():
            found = served.wrapped(collate(rows).to(served.device), lambda made: {"all": made.with_logits(read)})["all"]
        asked = [each for own in by_input.values() for each in own]
        for (number, _), own in zip(asked, found.cpu().split([len(tokens) for _, tokens in asked]), strict=True):
            yield number, (float(own[:, 0].sum()), bool(own[:, 1].all()))

    def generate_until(self, requests: list, disable_tqdm: bool = False) -> list[str]:
        by_sampling: dict[Sampling, dict[int, Request]] = defaultdict(dict)
        for number, (text, options) in enumerate(request.args for request in requests):
            sampling, ids = _sampling(options), self.tok_encode(text) or [self.prefix_token_id]
            if (room := self.max_length - sampling.max_tokens) < 1:
                raise InputError(f"A task's replies leave no room in {self.max_length} tokens. Lower --max-tokens.")
            self.truncated += len(ids) > room
            by_sampling[sampling][number] = Request(ids[-room:], seed_for(number))
        texts, self.has_generated = [""] * len(requests), True
        with closing(RowProgress(0, len(requests))) as tally:
            for sampling, own in by_sampling.items():
                # A task's stop strings are meant for the answer, and would cut reasoning short.
                until_end = replace(sampling, stop=()) if self._chat and self._format.template.reasons else sampling
                for reply, number in zip(self._generator.sampler.sample(own.values(), until_end), own, strict=True):
                    text = reply.content if self._chat else self.tokenizer.decode(reply.ids, skip_special_tokens=True)
                    texts[number] = postprocess_generated_text(text, list(sampling.stop), None)
                    tally.add(len(reply.ids))
        return texts


def _sampling(options: dict[str, Any]) -> Sampling:
    """Convert a task's generation options to sampling settings, or raise InputError if one is unsupported."""
    given = normalize_gen_kwargs(options, Sampling.max_tokens)
    stop, temperature = tuple(filter(None, given.pop("until"))), float(given.pop("temperature", 0.0))
    top_p, top_k = given.pop("top_p", None) or 1.0, max(0, given.pop("top_k", None) or 0)
    sampling = Sampling(given.pop("max_gen_toks"), temperature, top_p, top_k, stop)
    for name, value in given.items():
        if name != "do_sample" and not (name in ("num_beams", "repetition_penalty") and value == 1):
            raise InputError(
                f"A task asks for {name}={value}, which treadle's sampler lacks. Run it with the harness's own "
                "`--model hf`, on the result of `treadle export`."
            )
    return sampling
