"""`treadle eval`: a saved model's loss and task metrics on a file."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, tee
from typing import Any

from treadle import hardware, user_code
from treadle.data.batches import Batcher
from treadle.data.corpus import Corpus
from treadle.data.encoding import cache_of
from treadle.data.prompts import Prompt
from treadle.data.sources import Sources, locate_all
from treadle.data.tokenizer import token_bytes
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError, TreadleError
from treadle.evaluation.held_out import MICRO_BATCH_TOKENS, Score, score
from treadle.evaluation.task_metrics import Answered, Judge, find_metrics
from treadle.inference.draws import Sampling, stop_strings
from treadle.inference.generation import Generator
from treadle.inference.sampler import Request
from treadle.inference.saved import RUNNING_KEYS, Location, Saved, command_settings
from treadle.metrics import logs
from treadle.metrics.display import Tally
from treadle.model.config import row_length
from treadle.objectives.next_token import NextToken
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides

log = logging.getLogger(__name__)

SCORING_KEYS = (
    "data.seq_len",
    "data.loss_on",
    "data.system",
    "data.cache",
    "data.ignore_fields",
    "data.pack",
    "data.reset_position_ids",
    "data.reset_attention_mask",
    "data.eod_mask_loss",
    "train.micro_batch",
    "eval.micro_batch",
)
ROWS_AT_ONCE = 256


def evaluate(
    model: Location,
    data: Location | dict[str, Any],
    overrides: Overrides | None = None,
    *,
    metrics: Sequence[str | Callable] | str | Callable = (),
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
) -> Score:
    """Score a model on the whole of a source. `model` is a run, checkpoint, model or adapter folder, or a hub id.

    `metrics` judge its greedy replies, and are built-in names, `FILE.py:name` or functions.
    """
    wanted = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics)
    if not wanted and (max_tokens is not None or stop):
        raise InputError("--max-tokens and --stop are for replies, which only a metric needs. Add --metric NAME.")
    limit = Sampling.max_tokens if max_tokens is None else max_tokens
    sampling = Sampling(limit, stop=stop_strings(stop))
    with restoring_process(), logs.console(), user_code.loader() as load:
        recipe = command_settings(overrides, "eval", *RUNNING_KEYS, *SCORING_KEYS).replace({"data.valid": data})
        located, judge = locate_all(recipe.data), Judge(find_metrics(wanted, load, "--metric"))
        saved = Saved.find(model, recipe)
        if not recipe.data.seq_len and saved.metadata.seq_len:
            recipe = recipe.replace({"data.seq_len": saved.metadata.seq_len})
        if "data.system" not in recipe.stated_keys():
            recipe = recipe.replace({"data.system": saved.system})
        seq_len = row_length(recipe, saved.config)
        generator = Generator(saved, recipe, seq_len=seq_len)

        def prompts() -> Iterator[Prompt]:
            read, cache = generator.prompter.read, cache_of(recipe.data)
            return chain.from_iterable(read(source, cache, to_judge=True) for source in located["valid"])

        if wanted:
            judge.survey(prompts(), generator.context)
            if not judge.rows:
                raise InputError(f"{located['valid'][0]} is empty. Point to a file with rows in it.")
        if judge.all_have_replies:
            result = _loss(generator, recipe, located, seq_len)
        else:
            log.info("No loss is measured, as not every row has a reply to learn.")
            generator.prompter.report_unread()
            result = Score(math.nan, math.nan, None, 0, {})
        if not wanted:
            return result
        verdict = judge.verdict(_answered(generator, prompts(), judge.rows, sampling))
        if cut := round(verdict.truncated_share * judge.rows):
            log.warning("%d of %d replies were cut short by --max-tokens or the model's context.", cut, judge.rows)
        return replace(result, metrics=result.metrics | verdict.means, standard_errors=verdict.standard_errors)


def _loss(generator: Generator, recipe: Recipe, located: Sources, seq_len: int) -> Score:
    saved, device = generator.saved, generator.device
    corpus = Corpus(recipe.data, saved.tokenizer, seq_len, saved.vocab_size, sources=located)
    corpus.report()
    sources, wrapped = corpus.held_out("valid", pack=True), generator.served.wrapped
    hardware.tune_allocator(device)
    micro_rows = generator.micro_batch if wrapped.packed else None
    batcher = Batcher(ROWS_AT_ONCE, micro_rows, MICRO_BATCH_TOKENS[device.type] if wrapped.packed else 1, Ranks())
    batches = {name: batcher.first_rows(rows, len(rows)) for name, rows in sources.items()}
    result = score(wrapped, NextToken(saved.config), batches, token_bytes(saved.tokenizer), device, Ranks())
    if not math.isfinite(result.loss):
        raise TreadleError(f"The loss of {saved.path} is {result.loss}. If it is sound, try train.precision=fp32.")
    return result


def _answered(generator: Generator, prompts: Iterator[Prompt], rows: int, sampling: Sampling) -> Iterator[Answered]:
    prompts, again = tee(prompts)
    replies = generator.sampler.sample((Request(prompt.ids) for prompt in again), sampling)
    with closing(Tally(0, rows)) as tally:
        for reply, prompt in zip(replies, prompts, strict=True):
            tally.add(len(reply.ids))
            yield prompt, reply
