"""`treadle eval`, which measures a saved model's loss and task metrics on a data source."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle import hardware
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
from treadle.evaluation.comparison.figures import RowFigures, figure_names, row_figures, summary
from treadle.evaluation.episodes import (
    EpisodeOptions,
    Episodes,
    checked,
    loaded_code,
    played,
    prepare_for_episodes,
    scorer_for,
)
from treadle.evaluation.heads.command import HeadEvaluation
from treadle.evaluation.held_out import Score, score
from treadle.evaluation.predictions.rows import (
    EPISODE,
    FIELDS,
    SAMPLE_FIELDS,
    Sample,
    is_json_lines,
    json_line,
    require_free_fields,
    require_new,
    sample_fields,
    written_whole,
)
from treadle.evaluation.predictions.sampling import answered, starts_of, sum_up_rows, temperature_for
from treadle.evaluation.task_metrics import Metric, MetricScorer, find_metrics
from treadle.inference.constraints import check_tokenizer
from treadle.inference.episodes.player import Player
from treadle.inference.generation import PICTURE_KEYS, Generator
from treadle.inference.reply_shape import Schema, shape_of
from treadle.inference.sampler import Sampling, stop_strings
from treadle.inference.saved import RUNNING_KEYS, Location, Saved, command_settings
from treadle.inference.scorer import MICRO_BATCH_TOKENS, ROWS_AT_ONCE
from treadle.metrics import logs
from treadle.metrics.display import RowProgress
from treadle.model.loading.config import row_length
from treadle.model.next_token import NextToken
from treadle.privacy import Readers
from treadle.recipe import Recipe
from treadle.recipe.episodes import EPISODE_KEYS
from treadle.recipe.parsing import Overrides
from treadle.user_code import one_or_several

log = logging.getLogger(__name__)

SCORING_KEYS = (
    *PICTURE_KEYS,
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
NO_LOSS = Score(math.nan, math.nan, None, 0, {})
MODEL, SEEN = "prediction_model", "prediction_trained_on"  # the fields that `--out` has beside those of `predict`


@dataclass(frozen=True)
class Replies:
    """How the replies of an evaluation are drawn and scored. These are the options of `evaluate`."""

    metrics: Sequence[str | Callable] | str | Callable
    samples: int
    temperature: float | None
    top_p: float
    seed: int
    max_tokens: int | None
    stop: str | Sequence[str]
    schema: Schema | None
    choices: str | Sequence[str] | None
    episodes: EpisodeOptions

    @property
    def wanted(self) -> list[str | Callable]:
        return one_or_several(self.metrics)

    def sampling(self, has_episodes: bool) -> Sampling:
        """Check the options, and return those that say how one reply is generated."""
        given = {
            "--max-tokens and --stop are": self.max_tokens is not None or self.stop,
            "--schema and --choices are": self.schema is not None or self.choices is not None,
            "--samples and --temperature are": self.samples != 1 or self.temperature is not None,
            "--top-p and --seed are": self.top_p != 1 or self.seed,
        }
        if not self.wanted and not has_episodes and (flags := next(filter(given.get, given), None)):
            raise InputError(f"{flags} for replies, which only a metric needs. Add --metric NAME.")
        sampling = Sampling(
            USUAL_REPLY_TOKENS if self.max_tokens is None else self.max_tokens,
            temperature_for(self.samples, self.temperature),
            self.top_p,
            stop=stop_strings(self.stop),
            shape=shape_of(self.schema, self.choices),
        )
        if sampling.is_greedy and given["--top-p and --seed are"]:
            raise InputError("--top-p and --seed have no effect on greedy replies. Add --samples N or --temperature T.")
        return sampling


class Evaluated(NamedTuple):
    """One model's score, and its figures for each row."""

    score: Score
    rows: list[RowFigures]
    metrics: list[str]
    readers: Readers  # who can read the data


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
    samples: int = 1,
    temperature: float | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    out: Location | None = None,
    overwrite: bool = False,
    tools: Sequence[str | Callable] | str | Callable = (),
    environment: Any = None,
    agent: str | Callable | None = None,
    max_turns: int | None = None,
) -> Score:
    """Score a model on every row of `data`. `model` is a run, checkpoint, model or adapter folder, or a Hub id.

    `metrics` score the model's greedy replies. Each is a built-in name, `FILE.py:name` or a function. `max_tokens` is
    256 by default, or more if the reference replies need more. `schema`, a JSON Schema or its file, or else `choices`
    holds each reply to a shape.

    Several `samples` for each row are drawn at a `temperature` of 1 by default, and add pass@k and majority vote.
    `out` is a .jsonl file that gets each row with its replies and their scores.

    With `tools`, an `environment` or an `agent`, each sample is an episode of up to `max_turns` replies. The reward
    that an environment or agent gives is then a metric too.
    """
    if isinstance(model, list | tuple):
        raise InputError("evaluate takes one model. For several, use treadle.compare.")
    episodes = EpisodeOptions(tools, environment, agent, max_turns)
    replies = Replies(metrics, samples, temperature, top_p, seed, max_tokens, stop, schema, choices, episodes)
    path = None if out is None else Path(out).expanduser().absolute()
    return evaluate_each([model], data, overrides, replies, path, overwrite)[0].score


def evaluate_each(
    models: Sequence[Location],
    data: Location | dict[str, Any],
    overrides: Overrides | None,
    replies: Replies,
    out: Path | None,
    overwrite: bool,
    keep: Callable[[Prompt, list[Sample]], None] = lambda prompt, samples: None,
) -> list[Evaluated]:
    """Check the data against every model, and then load and score the models one after another.

    Every row is written to `out` with its samples, and passed to `keep`, once for each model.
    """
    keys, passed = replies.episodes.as_keys()
    recipe = command_settings(overrides, "eval", *RUNNING_KEYS, *SCORING_KEYS, *EPISODE_KEYS, options=keys)
    recipe, sampling = recipe.replace({"data.valid": data}), replies.sampling(bool(recipe.episodes))
    _check_out(out, overwrite, has_metrics=bool(replies.wanted or recipe.episodes))
    with restoring_process(), logs.console(), ExitStack() as stack:
        load, episodes = stack.enter_context(loaded_code(recipe, passed, sampling))
        located = locate_all(recipe.data)
        files = [file for source in located["valid"] for file in source.files]
        if out:
            require_new(out, overwrite, files)
        metrics, readers = find_metrics(replies.wanted, load, "--metric", recipe=recipe), Readers.of(files)
        scorer = scorer_for(metrics, episodes.player if episodes else None)
        if not (metrics := list(scorer.metrics)) and episodes:
            raise InputError(
                "Nothing would score these episodes. Add --metric NAME, or give the environment get_reward."
            )
        added = (*FIELDS, *SAMPLE_FIELDS, EPISODE, MODEL, SEEN) if out else ()
        waiting = [_Entrant.checked(model, recipe, located, scorer, sampling, added, episodes) for model in models]
        if waiting[1:] and not metrics and not all(isinstance(each, HeadEvaluation) for each in waiting):
            raise InputError("Models are compared by the scores of their replies. Add --metric NAME.")
        file, results = stack.enter_context(written_whole(out, readers)) if out else None, []

        def write(name: str, prompt: Prompt, samples: list[Sample], is_seen: bool) -> None:
            keep(prompt, samples)
            if file:
                about = {MODEL: name, SEEN: is_seen}
                file.write(json_line(prompt.fields | sample_fields(prompt, samples, scorer.judges) | about))

        for model in models:
            if models[1:]:
                log.info("Scoring %s", model)
            result, rows = waiting.pop(0).scored(replies, sampling, partial(write, str(model)))
            results.append(Evaluated(result, rows, [metric.name for metric in metrics], readers))
            if waiting:  # The next model needs this one's memory.
                gc.collect()
                torch.cuda.empty_cache()
        return results


def _check_out(out: Path | None, overwrite: bool, has_metrics: bool) -> None:
    if out is None and overwrite:
        raise InputError("--overwrite is for the file that --out names. Leave it out.")
    if out and not has_metrics:
        raise InputError("--out is for the scores of replies, which only a metric gives. Add --metric NAME.")
    if out and not is_json_lines(out):
        raise InputError("End --out in .jsonl for the scores by row, or with several models in .html for the report.")


@dataclass(frozen=True)
class _Entrant:
    """A model that has been found and checked against the data, and whose weights are not loaded yet."""

    generator: Generator
    recipe: Recipe
    located: Sources
    scorer: MetricScorer
    player: Player | None

    @classmethod
    def checked(
        cls,
        model: Location,
        recipe: Recipe,
        located: Sources,
        scorer: MetricScorer,
        sampling: Sampling,
        added_fields: Sequence[str],
        episodes: Episodes | None,
    ) -> "_Entrant | HeadEvaluation":
        """Find a model and check every row. No row may have one of `added_fields` already."""
        if (saved := Saved.find(model, recipe, may_score=True)).head:
            return HeadEvaluation.checked(saved, recipe, located, has_metrics=bool(scorer.metrics))
        generator = Generator(saved, recipe)
        prepare_for_episodes(generator, episodes, sampling.max_tokens)
        entrant = cls(generator, recipe, located, replace(scorer, columns={}), episodes.player if episodes else None)
        check_tokenizer(saved.chat_format, sampling.shape)

        def free_prompts() -> Iterator[Prompt]:
            for prompt in checked(entrant.prompts(), entrant.player, generator.prompter):
                require_free_fields(prompt, added_fields)
                yield prompt

        if scorer.metrics:
            entrant.scorer.survey(free_prompts(), entrant.generator.context)
            if not entrant.scorer.rows:
                raise InputError(f"{located['valid'][0]} is empty. Point to a file with rows in it.")
        return entrant

    def prompts(self) -> Iterator[Prompt]:
        read, cache = self.generator.prompter.read, cache_of(self.recipe.data)
        return chain.from_iterable(read(source, cache, to_judge=True) for source in self.located["valid"])

    def scored(
        self, replies: Replies, sampling: Sampling, keep: Callable[[Prompt, list[Sample], bool], None]
    ) -> tuple[Score, list[RowFigures]]:
        """Return the model's score, and its figures by row. `keep` also gets whether the row was trained on."""
        generator, scorer, saved = self.generator, self.scorer, self.generator.saved
        trained_digests = trained_prompts.find(saved.path, saved.metadata.training_set, cache_of(self.recipe.data))
        if saved.metadata.training_set and not len(trained_digests):
            log.warning("The prompts that %s was trained on are not on record here, so none is left out.", saved.path)
        if self.player:  # A loss on the rows' own replies would say nothing about episodes.
            result = NO_LOSS
        elif scorer.all_have_replies:
            result = _loss(generator, self.recipe, self.located, trained_digests)
        else:
            log.info("No loss is measured, as not every row has a reply to learn.")
            generator.prompter.report_unread()
            result = NO_LOSS
        rows: list[RowFigures] = []
        if not scorer.metrics:
            return result, rows
        if replies.max_tokens is None:
            sampling = replace(sampling, max_tokens=default_reply_tokens(scorer.longest_reference))
        starts = starts_of(self.prompts(), count(), replies.samples, replies.seed)
        if self.player:
            judged = played(self.player, generator.sampler, scorer, starts, sampling, generator.context)
        else:
            judged = scorer.scored(answered(generator.sampler, starts, sampling))

        def add(prompt: Prompt, samples: list[Sample]) -> None:
            is_seen = bool(are_seen(np.array([prompt.digests], np.uint64), trained_digests)[0])
            rows.append(row_figures(scorer.metrics, samples, is_seen))
            keep(prompt, samples, is_seen)
            tally.add(sum(len(reply.ids) for reply, _ in samples))

        with closing(RowProgress(0, scorer.rows)) as tally:
            whole = sum_up_rows(scorer, judged, replies.samples, add)
        if whole.truncated and self.player:
            message = "%d of %d episodes were cut off by --max-tokens, --max-turns or rl.episode_tokens."
            log.warning(message, whole.truncated, whole.rows)
        elif whole.truncated:
            log.warning("%d of %d replies were cut short by --max-tokens or the context.", whole.truncated, whole.rows)
        result = _with_metrics(result, scorer.metrics, replies.samples, rows)
        return replace(result, unreadable=dict(whole.unreadable), episodes=whole.episode_means), rows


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


def _with_metrics(result: Score, metrics: Sequence[Metric], samples: int, rows: Sequence[RowFigures]) -> Score:
    """Return `result` with the task metrics added, for all rows and for those that the model was not trained on."""
    names = figure_names([metric.name for metric in metrics], samples, rows)
    judges = tuple(metric.name for metric in metrics if metric.is_judge)

    def joined(loss: Score, of_rows: Sequence[RowFigures]) -> Score:
        fields = summary(names, of_rows)
        fields["metrics"] = loss.metrics | fields["metrics"]
        return replace(loss, samples=samples, model_labelled=judges, **fields)

    new = [row for row in rows if not row.is_seen]
    seen = len(rows) - len(new)
    unseen = joined(result.unseen or NO_LOSS, new) if seen and new else None
    return replace(joined(result, rows), seen_rows=seen, unseen=unseen, is_training_score=not new)
