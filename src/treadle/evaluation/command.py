"""`treadle eval`, which measures a saved model's loss and task metrics on a data source."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np

from treadle import hardware, user_code
from treadle.checkpoint import trained_prompts
from treadle.data.batching.batches import Batcher
from treadle.data.chat.tokenizer import token_bytes
from treadle.data.compiled import Lengths, Rows
from treadle.data.corpus import Corpus
from treadle.data.sources.locating import Sources, locate_all
from treadle.data.store.encoding import cache_of
from treadle.data.store.prompt_digests import are_seen
from treadle.data.store.prompts import USUAL_REPLY_TOKENS, Prompt, default_reply_tokens
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError, TreadleError
from treadle.evaluation.held_out import MICRO_BATCH_TOKENS, Score, score
from treadle.evaluation.task_metrics import Answered, MetricScorer, MetricScores, find_metrics
from treadle.inference.constraints import check_tokenizer
from treadle.inference.generation import Generator
from treadle.inference.reply_shape import Schema, shape_of
from treadle.inference.sampler import Reply, Sampling, stop_strings
from treadle.inference.saved import RUNNING_KEYS, Location, Saved, command_settings
from treadle.metrics import logs
from treadle.metrics.display import RowProgress
from treadle.model.loading.config import row_length
from treadle.model.next_token import NextToken
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides

log = logging.getLogger(__name__)

SCORING_KEYS = (
    "data.seq_len",
    "data.loss_on",
    "data.truncate",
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
NO_LOSS = Score(math.nan, math.nan, None, 0, {})


def evaluate(
    model: Location,
    data: Location | dict[str, Any],
    overrides: Overrides | None = None,
    *,
    metrics: Sequence[str | Callable] | str | Callable = (),
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    schema: Schema | None = None,
    choices: str | Sequence[str] | None = None,
) -> Score:
    """Score a model on every row of `data`. `model` is a run, checkpoint, model or adapter folder, or a Hub id.

    `metrics` score the model's greedy replies. Each is a built-in name, `FILE.py:name` or a function. `max_tokens` is
    256 by default, or more if the reference replies need more. `schema`, a JSON Schema or its file, or else `choices`
    holds each reply to a shape.
    """
    wanted = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics)
    if not wanted and (max_tokens is not None or stop):
        raise InputError("--max-tokens and --stop are for replies, which only a metric needs. Add --metric NAME.")
    if not wanted and (schema is not None or choices is not None):
        raise InputError("--schema and --choices are for replies, which only a metric needs. Add --metric NAME.")
    shape = shape_of(schema, choices)
    sampling = Sampling(USUAL_REPLY_TOKENS if max_tokens is None else max_tokens, stop=stop_strings(stop), shape=shape)
    with restoring_process(), logs.console(), user_code.loader() as load:
        recipe = command_settings(overrides, "eval", *RUNNING_KEYS, *SCORING_KEYS).replace({"data.valid": data})
        located, judge = locate_all(recipe.data), MetricScorer(find_metrics(wanted, load, "--metric"))
        generator = Generator(saved := Saved.find(model, recipe), recipe)
        check_tokenizer(saved.chat_format, shape)
        trained_digests = trained_prompts.find(saved.path, saved.metadata.training_set, cache_of(recipe.data))

        def prompts() -> Iterator[Prompt]:
            read, cache = generator.prompter.read, cache_of(recipe.data)
            return chain.from_iterable(read(source, cache, to_judge=True) for source in located["valid"])

        if wanted:
            judge.survey(prompts(), generator.context)
            if not judge.rows:
                raise InputError(f"{located['valid'][0]} is empty. Point to a file with rows in it.")
        if judge.all_have_replies:
            result = _loss(generator, recipe, located, trained_digests)
        else:
            log.info("No loss is measured, as not every row has a reply to learn.")
            generator.prompter.report_unread()
            result = NO_LOSS
        if not wanted:
            return result
        if max_tokens is None:
            sampling = replace(sampling, max_tokens=default_reply_tokens(judge.longest_reference))
        return _with_metrics(
            result, judge, _generate_replies(generator, prompts(), judge.rows, sampling), trained_digests
        )


def _loss(generator: Generator, recipe: Recipe, located: Sources, trained_digests: np.ndarray) -> Score:
    """Measure the model's loss on the located data, and separately on the rows that it was not trained on.

    `trained_digests` holds the digests of the prompts that the model was trained on.
    """
    saved, device, data = generator.saved, generator.device, recipe.data
    truncates = bool(data.seq_len) if data.truncate == "auto" else data.truncate
    # Running text is cut into windows of the length that the model was trained on.
    if not data.seq_len and saved.metadata.seq_len:
        recipe = recipe.replace({"data.seq_len": saved.metadata.seq_len})
    lengths = Lengths(row_length(recipe, saved.config), generator.context, truncates)
    # For a chat model, a text beside a label is more likely to be a question than a document, so that is refused.
    fatal_checks = ("text",) if generator.is_chat else ()
    corpus = Corpus(
        data,
        saved.chat_format,
        lengths,
        saved.vocab_size,
        located,
        fatal_checks=fatal_checks,
        learnt_before=trained_digests,
    )
    corpus.report()
    generator.seq_len = max(lengths.row, corpus.longest_example)
    whole, division = corpus.held_out("valid", pack=True, with_seen=True), corpus.division
    wrapped = generator.served.wrapped
    hardware.tune_allocator(device)
    micro_rows = generator.micro_batch if wrapped.packed else None
    batcher = Batcher(ROWS_AT_ONCE, micro_rows, MICRO_BATCH_TOKENS[device.type] if wrapped.packed else 1, Ranks())

    def scored(sources: dict[str, Rows]) -> Score:
        batches = {name: batcher.first_rows(rows, len(rows)) for name, rows in sources.items()}
        return score(wrapped, NextToken(saved.config), batches, token_bytes(saved.tokenizer), device, Ranks())

    if not math.isfinite((result := scored(whole)).loss):
        raise TreadleError(f"The loss of {saved.path} is {result.loss}. If it is sound, try train.precision=fp32.")
    seen, is_training_score = division.seen["valid"], "valid" in division.all_seen
    unseen = scored(corpus.held_out("valid", pack=True)) if seen and not is_training_score else None
    return replace(result, seen_rows=seen, unseen=unseen, is_training_score=is_training_score)


def _with_metrics(
    result: Score, judge: MetricScorer, answered: Iterator[Answered], trained_digests: np.ndarray
) -> Score:
    """Return `result` with the task metrics added, for all rows and for those that the model was not trained on."""
    of_unseen = MetricScores({metric.name: [] for metric in judge.metrics})

    def keep(prompt: Prompt, reply: Reply, scores: dict) -> None:
        if not are_seen(np.array([prompt.digests], np.uint64), trained_digests)[0]:
            of_unseen.add(reply, scores)

    def joined(loss: Score, verdict: MetricScores) -> Score:
        lengths: dict[str, Any] = verdict.lengths
        return replace(loss, metrics=loss.metrics | verdict.means, standard_errors=verdict.standard_errors, **lengths)

    whole = judge.verdict(answered, keep)
    if whole.truncated:
        log.warning("%d of %d replies were cut short by --max-tokens or the context.", whole.truncated, whole.rows)
    seen = whole.rows - of_unseen.rows
    unseen = joined(result.unseen or NO_LOSS, of_unseen) if seen and of_unseen.rows else None
    return replace(joined(result, whole), seen_rows=seen, unseen=unseen, is_training_score=not of_unseen.rows)


def _generate_replies(
    generator: Generator, prompts: Iterator[Prompt], rows: int, sampling: Sampling
) -> Iterator[Answered]:
    """Generate a reply to each prompt while showing progress, and yield the prompt with its reply."""
    answered = generator.sampler.answer(prompts, repeat(0), sampling)
    with closing(RowProgress(0, rows)) as tally:
        for reply, prompt in answered:
            tally.add(len(reply.ids))
            yield prompt, reply
