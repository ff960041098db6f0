"""`treadle predict`: batch inference that writes each row of a data source together with the model's reply."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from treadle import hardware
from treadle.data.sources.locating import Located, locate
from treadle.data.store.encoding import cache_of, content_key
from treadle.data.store.prompts import USUAL_REPLY_TOKENS, Prompt, default_reply_tokens, surveyed
from treadle.distributed import joining
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.distributed.supervisor import on_ranks
from treadle.errors import InputError
from treadle.evaluation.episodes import EpisodeOptions, checked, loaded_code, played, prepare_for_episodes, scorer_for
from treadle.evaluation.predictions.file import PredictionsFile
from treadle.evaluation.predictions.rows import (
    EPISODE,
    FIELDS,
    SAMPLE_FIELDS,
    Sample,
    is_json_lines,
    require_free_fields,
)
from treadle.evaluation.predictions.sampling import (
    answered,
    by_row,
    definition_of,
    starts_of,
    sum_up_rows,
    temperature_for,
)
from treadle.evaluation.predictions.scores import predict_scores
from treadle.evaluation.task_metrics import Judged, MetricScorer, find_metrics
from treadle.files import digest
from treadle.inference.constraints import check_tokenizer
from treadle.inference.episodes.player import Player
from treadle.inference.generation import SAMPLING_KEYS, Generator
from treadle.inference.reply_shape import Schema, shape_of
from treadle.inference.sampler import Sampling, stop_strings
from treadle.inference.saved import Location, Saved, command_settings
from treadle.metrics import logs
from treadle.metrics.display import RowProgress
from treadle.privacy import Readers
from treadle.recipe import Recipe
from treadle.recipe.episodes import EPISODE_KEYS
from treadle.recipe.parsing import Overrides
from treadle.user_code import one_or_several
from treadle.wording import counted

log = logging.getLogger(__name__)

ROWS_IN_A_ROUND = 8  # the number of results that each rank sends to the main rank at a time


@dataclass(frozen=True)
class _Order:
    """What the caller has asked of each row."""

    sampling: Sampling
    max_tokens: int | None  # the caller's own limit; if it is None, the one in `sampling` rises to fit the references
    samples: int
    metrics: Sequence[str | Callable]
    seed: int
    raw: bool
    has_episodes: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether each row gets one reply, with no scores and no episode."""
        return self.samples == 1 and not self.metrics and not self.has_episodes

    @property
    def has_options(self) -> bool:
        """Whether the caller has changed any of the options for replies from its default."""
        defaults = _Order(Sampling(USUAL_REPLY_TOKENS), max_tokens=None, samples=1, metrics=[], seed=0, raw=False)
        return self != defaults


class _Survey(NamedTuple):
    """What a first reading of the rows has found."""

    rows: int
    prompts_digest: str
    longest_reference: int  # in tokens


@dataclass(frozen=True)
class _Answerer:
    """What one rank needs to answer and score the rows of a source. The weights are loaded by `answers`."""

    order: _Order
    settings: Recipe
    source: Located
    generator: Generator
    player: Player | None
    scorer: MetricScorer
    ranks: Ranks

    @property
    def cache(self) -> Path:
        return cache_of(self.settings.data)

    def read(self) -> Iterator[Prompt]:
        return self.generator.prompter.read(self.source, self.cache)

    def survey(self) -> _Survey:
        """Check every row, before any weights are loaded."""
        prompter, added = self.generator.prompter, FIELDS if self.order.is_plain else (*FIELDS, *SAMPLE_FIELDS, EPISODE)
        prompts = checked(self.read(), self.player, prompter)
        total, running, has_text, longest = 0, "", False, 0
        for prompt in surveyed(prompts, self.generator.context, "get a null prediction"):
            require_free_fields(prompt, added)
            longest = max(longest, prompt.reference_tokens)
            running = digest(running, prompt.ids, *(picture.digest for picture in prompt.pictures))
            total, has_text = total + 1, has_text or prompt.is_plain_text
        if not total:
            raise InputError(f"{self.source} is empty. Point to a file with rows in it.")
        if self.order.raw and not has_text:
            raise InputError(
                "--raw is for rows of plain text. Leave it out, or give the source columns: {text: FIELD}."
            )
        prompter.report_unread()
        return _Survey(total, running, longest)

    def key(self, inputs: tuple[list, str], survey: _Survey, sampling: Sampling) -> str:
        """Return the digest of all that the predictions depend on. `inputs` identify the data and the model.

        A setting that earlier releases lacked is added only if it is used, so that their files keep their keys.
        """
        generator, order = self.generator, self.order
        parts: list[Any] = [
            *inputs,
            {name: value for name, value in asdict(sampling).items() if name != "shape"},
            None if sampling.is_greedy else order.seed,
            self.settings.model.config,
            generator.dtype,
            survey.prompts_digest,
        ]
        parts += ["4-bit"] * generator.saved.in_4bit + ["int8"] * generator.in_int8
        if sampling.shape:
            parts.append(sampling.shape.grammar)
        if not order.is_plain:
            parts += [order.samples, [definition_of(each, self.cache) for each in self.scorer.metrics]]
        if self.player:
            parts.append(self.player.definition)
        return digest(*parts)

    def answers(self, rows: range, sampling: Sampling) -> Iterator[Any]:
        """Load the weights, and return the results of all ranks for these rows. Every rank must read all of them.

        Each result is a prompt with one of its replies. An episode has its scores too.
        """
        generator, ranks, samples = self.generator, self.ranks, self.order.samples
        sampler = ranks.together(generator.load)
        hardware.tune_allocator(generator.device)
        numbers = rows[ranks.rank :: ranks.world_size]
        starts = starts_of(generator.prompter.read(self.source, self.cache, numbers), numbers, samples, self.order.seed)
        own = (
            played(self.player, sampler, self.scorer, starts, sampling, generator.context)
            if self.player
            else answered(sampler, starts, sampling)
        )
        return chain.from_iterable(_in_file_order(by_row(own, samples), ranks))


def predict(
    model: Location,
    data: Location | dict[str, Any],
    out: Location,
    overrides: Overrides | None = None,
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float = 1.0,
    stop: str | Sequence[str] = (),
    seed: int = 0,
    raw: bool = False,
    overwrite: bool = False,
    nproc: int | None = None,
    schema: Schema | None = None,
    choices: str | Sequence[str] | None = None,
    samples: int = 1,
    metrics: Sequence[str | Callable] | str | Callable = (),
    tools: Sequence[str | Callable] | str | Callable = (),
    environment: Any = None,
    agent: str | Callable | None = None,
    max_turns: int | None = None,
) -> Path:
    """Write each row of `data` to `out` as a line of JSON, with the model's reply in the field `prediction`.

    Repeating an interrupted call resumes it. `max_tokens` is 256 by default, or more if the rows' reference replies
    need more. `schema`, a JSON Schema or its file, or else `choices` holds each prediction to a shape.

    With several `samples`, the replies are listed in `prediction_samples`, and `temperature` is 1 by default instead
    of 0. Each of `metrics` scores every reply, as in `evaluate`. With `tools`, an `environment` or an `agent`, each
    sample is an episode of up to `max_turns` replies, which is written to `prediction_episode`.
    """
    sampling = Sampling(
        USUAL_REPLY_TOKENS if max_tokens is None else max_tokens,
        temperature_for(samples, temperature),
        top_p,
        stop=stop_strings(stop),
        shape=shape_of(schema, choices),
    )
    keys, passed = EpisodeOptions(tools, environment, agent, max_turns).as_keys()
    settings = command_settings(overrides, "predict", *SAMPLING_KEYS, *EPISODE_KEYS, "data.cache", options=keys)
    settings = settings.replace({"data.test": data})
    if not is_json_lines(path := Path(out).expanduser().absolute()):
        raise InputError(
            f"Predictions are lines of JSON. End --out in .jsonl, as in {path.with_suffix('.jsonl').name}."
        )
    if len(settings.data.test) != 1:
        raise InputError("predict takes one source: a file, a folder or a glob.")
    order = _Order(sampling, max_tokens, samples, one_or_several(metrics), seed, raw, bool(settings.episodes))
    on_ranks(partial(_predict_on_rank, model, settings, passed, path, order, overwrite), nproc)
    return path


def _predict_on_rank(
    model: Location, settings: Recipe, passed: dict, out: Path, order: _Order, overwrite: bool
) -> None:
    """Do this rank's share of `predict`: the model's replies to the rows, or its scores if it has a score head."""
    with restoring_process(), ExitStack() as stack:
        ranks, _ = stack.enter_context(joining.joined(settings.train.device, needs_group=False))
        stack.enter_context(logs.console(speak=ranks.is_main))
        (source,) = ranks.together(partial(locate, settings.data.test, "valid"))
        order.sampling.warn_of_unused_settings()
        if _is_within(out, settings.data.test[0].path) or out.resolve() in {file.resolve() for file in source.files}:
            raise InputError(f"{out} is part of --data. Set --out to a new file outside it.")
        saved = ranks.together(partial(Saved.find, model, settings, may_score=True))
        if saved.head and order.has_options:
            raise InputError(f"{model} gives scores, and writes no replies. Leave out the options for replies.")
        if saved.head:
            predict_scores(saved, settings, source, out, overwrite, ranks)
        else:
            with _answerer(saved, settings, passed, source, order, ranks) as answerer:
                _predict_replies(answerer, out, overwrite)


@contextmanager
def _answerer(
    saved: Saved, settings: Recipe, passed: dict, source: Located, order: _Order, ranks: Ranks
) -> Iterator[_Answerer]:
    """Check the model's chat format, and load the user's code for the length of the `with` block.

    Only the main rank scores single replies. Episodes are scored on the rank that plays them, since a metric may read
    their environments.
    """
    with ExitStack() as stack:
        generator = ranks.together(lambda: Generator(saved, settings, order.raw, ranks=ranks))
        ranks.together(partial(check_tokenizer, saved.chat_format, order.sampling.shape))
        load, episodes = ranks.together(lambda: stack.enter_context(loaded_code(settings, passed, order.sampling)))
        player = episodes.player if episodes else None
        ranks.together(partial(prepare_for_episodes, generator, episodes, order.sampling.max_tokens))
        wanted = order.metrics if ranks.is_main or player else ()
        scorer = ranks.together(lambda: scorer_for(find_metrics(wanted, load, "--metric", recipe=settings), player))
        yield _Answerer(order, settings, source, generator, player, scorer, ranks)


def _predict_replies(answerer: _Answerer, out: Path, overwrite: bool) -> None:
    """Answer this rank's share of the rows that `out` still lacks. The main rank writes those of all ranks."""
    order, source, scorer, ranks = answerer.order, answerer.source, answerer.scorer, answerer.ranks
    survey = ranks.on_main(answerer.survey)
    has_metrics = order.metrics and (ranks.is_main or answerer.player)
    ranks.together(lambda: scorer.survey(answerer.read(), None) if has_metrics else None)
    cache, saved = answerer.cache, answerer.generator.saved
    inputs = ranks.on_main(lambda: (content_key(source, cache), saved.fingerprint(cache)))
    key_of = partial(answerer.key, inputs, survey)
    with closing(PredictionsFile(out, Readers.of(source.files), order.is_plain)) as file:
        sampling = order.sampling
        # A file that was begun with the default of 256 tokens is resumed with that limit.
        if order.max_tokens is None and (overwrite or not ranks.on_main(lambda: file.was_begun_for(key_of(sampling)))):
            sampling = replace(sampling, max_tokens=default_reply_tokens(survey.longest_reference))
        done = ranks.on_main(lambda: file.resume(key_of(sampling), answerer.read, survey.rows, overwrite))
        if done == survey.rows:
            return
        results, cut = answerer.answers(range(done, survey.rows), sampling), 0
        if ranks.is_main:
            with closing(RowProgress(done, survey.rows)) as tally:
                cut = _write(results if answerer.player else scorer.scored(results), file, scorer, order.samples, tally)
        else:
            deque(results, maxlen=0)  # Reading the results is what sends this rank's to the main one.
        ranks.on_main(file.finish)
    if cut and answerer.player:
        log.warning("%s cut off by a limit, which `cut_by` names.", counted(cut, "episode was", "episodes were"))
    elif cut:
        message = "%s cut short, by --max-tokens %d or the model's context."
        log.warning(message, counted(cut, "reply was", "replies were"), sampling.max_tokens)
    log.info("The predictions are in %s", out)


def _write(
    judged: Iterable[Judged], file: PredictionsFile, scorer: MetricScorer, samples: int, tally: RowProgress
) -> int:
    """Write the replies to the file with their scores, and return how many were cut short."""
    cut = 0

    def write(prompt: Prompt, scored: list[Sample]) -> None:
        nonlocal cut
        file.write(prompt, scored, scorer.judges)
        tally.add(sum(len(reply.ids) for reply, _ in scored))
        cut += sum(bool(reply.ids) and not reply.ended for reply, _ in scored)

    sum_up_rows(scorer, judged, samples, write)
    return cut


def _is_within(file: Path, source: str) -> bool:
    """Return whether `file` lies in the folder, or matches the glob, that `source` names."""
    return file.resolve().is_relative_to(Path(source).resolve()) or file.match(str(Path(source).absolute()))


def _in_file_order(own_results: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    """Yield the results of all ranks in the order of the file, whose rows were dealt to the ranks round-robin."""
    if ranks.world_size == 1:
        yield from own_results
    while any(rounds := ranks.each(lambda: list(islice(own_results, ROWS_IN_A_ROUND)))):
        yield from filter(None, chain.from_iterable(zip_longest(*rounds)))
