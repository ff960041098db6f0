"""`treadle predict`: batch inference that writes each row of a data source together with the model's reply."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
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
from treadle.evaluation.predictions.file import FIELDS, PredictionsFile
from treadle.files import digest, seed_for
from treadle.inference.constraints import check_tokenizer
from treadle.inference.generation import SAMPLING_KEYS, Generator
from treadle.inference.reply_shape import Schema, shape_of
from treadle.inference.sampler import Sampling, stop_strings
from treadle.inference.saved import Location, Saved, command_settings
from treadle.metrics import logs
from treadle.metrics.display import RowProgress
from treadle.privacy import Readers
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides
from treadle.wording import counted

log = logging.getLogger(__name__)

ROWS_IN_A_ROUND = 8  # the number of results that each rank sends to the main rank at a time


def predict(
    model: Location,
    data: Location | dict[str, Any],
    out: Location,
    overrides: Overrides | None = None,
    *,
    max_tokens: int | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop: str | Sequence[str] = (),
    seed: int = 0,
    raw: bool = False,
    overwrite: bool = False,
    nproc: int | None = None,
    schema: Schema | None = None,
    choices: str | Sequence[str] | None = None,
) -> Path:
    """Write each row of `data` to `out` as a line of JSON, with the model's reply in the field `prediction`.

    Repeating an interrupted call resumes it. `max_tokens` is 256 by default, or more if the rows' reference replies
    need more. `schema`, a JSON Schema or its file, or else `choices` holds each prediction to a shape.
    """
    sampling = Sampling(
        USUAL_REPLY_TOKENS if max_tokens is None else max_tokens,
        temperature,
        top_p,
        stop=stop_strings(stop),
        shape=shape_of(schema, choices),
    )
    settings = command_settings(overrides, "predict", *SAMPLING_KEYS, "data.cache").replace({"data.test": data})
    if (path := Path(out).expanduser().absolute()).suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(
            f"Predictions are lines of JSON. End --out in .jsonl, as in {path.with_suffix('.jsonl').name}."
        )
    if len(settings.data.test) != 1:
        raise InputError("predict takes one source: a file, a folder or a glob.")
    on_ranks(partial(_predict_on_rank, model, settings, path, sampling, max_tokens, seed, raw, overwrite), nproc)
    return path


def _predict_on_rank(
    model: Location,
    settings: Recipe,
    out: Path,
    sampling: Sampling,
    max_tokens: int | None,
    seed: int,
    raw: bool,
    overwrite: bool,
) -> None:
    """Answer this rank's share of the rows, and on the main rank write all of the replies to `out`.

    `max_tokens` is the caller's own limit. If it is None, the limit in `sampling` rises to fit the references.
    """
    with restoring_process(), ExitStack() as stack:
        ranks, _ = stack.enter_context(joining.joined(settings.train.device, needs_group=False))
        stack.enter_context(logs.console(speak=ranks.is_main))
        (source,), cache = ranks.together(partial(locate, settings.data.test, "valid")), cache_of(settings.data)
        sampling.warn_of_unused_settings()
        if _is_within(out, settings.data.test[0].path) or out.resolve() in {file.resolve() for file in source.files}:
            raise InputError(f"{out} is part of --data. Set --out to a new file outside it.")
        generator = ranks.together(lambda: Generator(Saved.find(model, settings), settings, raw, ranks=ranks))
        ranks.together(partial(check_tokenizer, generator.saved.chat_format, sampling.shape))
        read = partial(generator.prompter.read, source, cache)
        total, prompts_digest, longest = ranks.on_main(lambda: _survey(read(), str(source), generator, raw))
        inputs = ranks.on_main(lambda: (content_key(source, cache), generator.saved.fingerprint(cache)))

        def key_of(sampling: Sampling) -> str:
            # The shape is added only if there is one, so that the keys of earlier files stay the same.
            plain = {name: value for name, value in asdict(sampling).items() if name != "shape"}
            shape = [sampling.shape.grammar] if sampling.shape else []
            settings_used = plain, None if sampling.is_greedy else seed, settings.model.config
            formats = ["4-bit"] * generator.saved.in_4bit + ["int8"] * generator.in_int8
            return digest(*inputs, *settings_used, generator.dtype, prompts_digest, *formats, *shape)

        file = stack.enter_context(closing(PredictionsFile(out, Readers.of(source.files))))
        # A file that was begun with the default of 256 tokens is resumed with that limit.
        if max_tokens is None and (overwrite or not ranks.on_main(partial(file.was_begun_for, key_of(sampling)))):
            sampling = replace(sampling, max_tokens=default_reply_tokens(longest))
        if (done := ranks.on_main(partial(file.open, key_of(sampling), read, overwrite))) == total:
            ranks.on_main(file.finish)
            return log.info("%s already has all %s.", out, counted(total, "prediction"))
        if done:
            log.info("Resuming after row %s.", f"{done:,}")
        sampler = ranks.together(generator.load)
        hardware.tune_allocator(generator.device)
        numbers = range(done + ranks.rank, total, ranks.world_size)
        answered = sampler.answer(read(numbers), (seed_for(seed, number) for number in numbers), sampling)
        own_results = ((prompt.fields, reply) for reply, prompt in answered)
        tally, cut = stack.enter_context(closing(RowProgress(done, total))) if ranks.is_main else None, 0
        for fields, reply in _in_file_order(own_results, ranks):
            if tally:
                file.write(fields, reply)
                tally.add(len(reply.ids))
                cut += bool(reply.ids) and not reply.ended
        ranks.on_main(file.finish)
        if cut:
            message = "%s cut short, by --max-tokens %d or the model's context."
            log.warning(message, counted(cut, "reply was", "replies were"), sampling.max_tokens)
        log.info("The predictions are in %s", out)


def _is_within(file: Path, source: str) -> bool:
    """Return whether `file` lies in the folder, or matches the glob, that `source` names."""
    return file.resolve().is_relative_to(Path(source).resolve()) or file.match(str(Path(source).absolute()))


def _survey(prompts: Iterator[Prompt], name: str, generator: Generator, raw: bool) -> tuple[int, str, int]:
    """Check every row, before any weights are loaded.

    Return the number of rows, a digest of their prompts, and the number of tokens in the longest reference.
    """
    total, running, has_text, longest = 0, "", False, 0
    for prompt in surveyed(prompts, generator.context, "get a null prediction"):
        if taken := next((name for name in FIELDS if name in prompt.fields), None):
            raise InputError(f"{prompt.place}: the row has a {taken} already, which would be lost. Rename that field.")
        longest = max(longest, prompt.reference_tokens)
        total, running, has_text = total + 1, digest(running, prompt.ids), has_text or prompt.is_plain_text
    if not total:
        raise InputError(f"{name} is empty. Point to a file with rows in it.")
    if raw and not has_text:
        raise InputError("--raw is for rows of plain text. Leave it out, or give the source columns: {text: FIELD}.")
    generator.prompter.report_unread()
    return total, running, longest


def _in_file_order(own_results: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    """Yield the results of all ranks in the order of the file, whose rows were dealt to the ranks round-robin."""
    if ranks.world_size == 1:
        yield from own_results
    while any(rounds := ranks.each(lambda: list(islice(own_results, ROWS_IN_A_ROUND)))):
        yield from filter(None, chain.from_iterable(zip_longest(*rounds)))
