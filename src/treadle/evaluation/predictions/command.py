"""`treadle predict`: batch inference that writes each row of a data source together with the model's reply."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from treadle import hardware
from treadle.data.sources.locating import locate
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
    """Answer this rank's share of the rows. The main rank scores all of the replies, and writes them to `out`.

    Episodes are scored on the rank that plays them, since a metric may read their environments.
    """
    sampling, seed, raw = order.sampling, order.seed, order.raw
    with restoring_process(), ExitStack() as stack:
        ranks, _ = stack.enter_context(joining.joined(settings.train.device, needs_group=False))
        stack.enter_context(logs.console(speak=ranks.is_main))
        (source,), cache = ranks.together(partial(locate, settings.data.test, "valid")), cache_of(settings.data)
        sampling.warn_of_unused_settings()
        if _is_within(out, settings.data.test[0].path) or out.resolve() in {file.resolve() for file in source.files}:
            raise InputError(f"{out} is part of --data. Set --out to a new file outside it.")
        if (saved := ranks.together(partial(Saved.find, model, settings, may_score=True))).head:
            if order != _Order(Sampling(USUAL_REPLY_TOKENS), None, 1, [], 0, False):
                raise InputError(f"{model} gives scores, and writes no replies. Leave out the options for replies.")
            return predict_scores(saved, settings, source, out, overwrite, ranks)
        generator = ranks.together(lambda: Generator(saved, settings, raw, ranks=ranks))
        ranks.together(partial(check_tokenizer, generator.saved.chat_format, sampling.shape))
        load, episodes = ranks.together(lambda: stack.enter_context(loaded_code(settings, passed, sampling)))
        player = episodes.player if episodes else None
        ranks.together(partial(prepare_for_episodes, generator, episodes, sampling.max_tokens))
        read = partial(generator.prompter.read, source, cache)
        wanted = order.metrics if ranks.is_main or player else ()
        scorer = ranks.together(lambda: scorer_for(find_metrics(wanted, load, "--metric", recipe=settings), player))
        total, prompts_digest, longest = ranks.on_main(
            lambda: _survey(checked(read(), player, generator.prompter), str(source), generator, order)
        )
        ranks.together(lambda: scorer.survey(read(), None) if wanted else None)
        inputs = ranks.on_main(lambda: (content_key(source, cache), generator.saved.fingerprint(cache)))

        def key_of(sampling: Sampling) -> str:
            # The shape is added only if there is one, so that the keys of earlier files stay the same.
            plain = {name: value for name, value in asdict(sampling).items() if name != "shape"}
            shape = [sampling.shape.grammar] if sampling.shape else []
            settings_used = plain, None if sampling.is_greedy else seed, settings.model.config
            formats = ["4-bit"] * generator.saved.in_4bit + ["int8"] * generator.in_int8
            scoring: list = (
                [] if order.is_plain else [order.samples, [definition_of(each, cache) for each in scorer.metrics]]
            )
            scoring += [player.definition] if player else []
            return digest(*inputs, *settings_used, generator.dtype, prompts_digest, *formats, *shape, *scoring)

        file = stack.enter_context(closing(PredictionsFile(out, Readers.of(source.files), order.is_plain)))
        # A file that was begun with the default of 256 tokens is resumed with that limit.
        if order.max_tokens is None and (overwrite or not ranks.on_main(lambda: file.was_begun_for(key_of(sampling)))):
            sampling = replace(sampling, max_tokens=default_reply_tokens(longest))
        if (done := ranks.on_main(lambda: file.open(key_of(sampling), read, overwrite))) == total:
            ranks.on_main(file.finish)
            return log.info("%s already has all %s.", out, counted(total, "prediction"))
        if done:
            log.info("Resuming after row %s.", f"{done:,}")
        sampler = ranks.together(generator.load)
        hardware.tune_allocator(generator.device)
        numbers = range(done + ranks.rank, total, ranks.world_size)
        starts = starts_of(read(numbers), numbers, order.samples, seed)
        own = (
            played(player, sampler, scorer, starts, sampling, generator.context)
            if player
            else answered(sampler, starts, sampling)
        )
        results = chain.from_iterable(_in_file_order(by_row(own, order.samples), ranks))
        cut = 0
        if ranks.is_main:
            judged = results if player else scorer.scored(results)
            cut = _write(judged, file, scorer, order.samples, stack.enter_context(closing(RowProgress(done, total))))
        else:
            deque(results, maxlen=0)  # Reading the results is what sends this rank's to the main one.
        ranks.on_main(file.finish)
        if cut and player:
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


def _survey(prompts: Iterator[Prompt], name: str, generator: Generator, order: _Order) -> tuple[int, str, int]:
    """Check every row, before any weights are loaded.

    Return the number of rows, a digest of their prompts, and the number of tokens in the longest reference.
    """
    total, running, has_text, longest = 0, "", False, 0
    for prompt in surveyed(prompts, generator.context, "get a null prediction"):
        require_free_fields(prompt, FIELDS if order.is_plain else (*FIELDS, *SAMPLE_FIELDS, EPISODE))
        longest = max(longest, prompt.reference_tokens)
        running = digest(running, prompt.ids, *(picture.digest for picture in prompt.pictures))
        total, has_text = total + 1, has_text or prompt.is_plain_text
    if not total:
        raise InputError(f"{name} is empty. Point to a file with rows in it.")
    if order.raw and not has_text:
        raise InputError("--raw is for rows of plain text. Leave it out, or give the source columns: {text: FIELD}.")
    generator.prompter.report_unread()
    return total, running, longest


def _in_file_order(own_results: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    """Yield the results of all ranks in the order of the file, whose rows were dealt to the ranks round-robin."""
    if ranks.world_size == 1:
        yield from own_results
    while any(rounds := ranks.each(lambda: list(islice(own_results, ROWS_IN_A_ROUND)))):
        yield from filter(None, chain.from_iterable(zip_longest(*rounds)))
