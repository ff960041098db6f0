"""`treadle predict`: each row of a source, with the model's reply."""

import fcntl
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from itertools import chain, islice, tee, zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from treadle import hardware
from treadle.data.encoding import cache_of, content_key
from treadle.data.prompts import Prompt, surveyed
from treadle.data.sources import locate
from treadle.distributed import joining
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.distributed.supervisor import on_ranks
from treadle.errors import InputError
from treadle.files import digest, seed_for, write_text, writing
from treadle.inference.draws import Sampling, stop_strings
from treadle.inference.generation import SAMPLING_KEYS, Generator
from treadle.inference.sampler import Request
from treadle.inference.saved import Location, Saved, command_settings
from treadle.metrics import logs
from treadle.metrics.display import Tally
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides

log = logging.getLogger(__name__)

FIELD = "prediction"
FORMAT_VERSION = 1  # of the hidden file that says what the predictions are of
ROWS_IN_A_ROUND = 8  # that a rank hands to the first at one time


def predict(
    model: Location,
    data: Location | dict[str, Any],
    out: Location,
    overrides: Overrides | None = None,
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop: str | Sequence[str] = (),
    seed: int = 0,
    raw: bool = False,
    overwrite: bool = False,
    nproc: int | None = None,
) -> Path:
    """Write each row of `data` to `out` as a line of JSON, with a `prediction`. The same call again resumes."""
    sampling = Sampling(max_tokens, temperature, top_p, stop=stop_strings(stop))
    settings = command_settings(overrides, "predict", *SAMPLING_KEYS, "data.cache").replace({"data.test": data})
    if (path := Path(out).expanduser().absolute()).suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(
            f"Predictions are lines of JSON. End --out in .jsonl, as in {path.with_suffix('.jsonl').name}."
        )
    if len(settings.data.test) != 1:
        raise InputError("predict takes one source: a file, a folder or a glob.")
    on_ranks(partial(_predict_on_rank, model, settings, path, sampling, seed, raw, overwrite), nproc)
    return path


def _predict_on_rank(
    model: Location, settings: Recipe, out: Path, sampling: Sampling, seed: int, raw: bool, overwrite: bool
) -> None:
    with ExitStack() as stack:
        stack.enter_context(restoring_process())
        ranks, _ = stack.enter_context(joining.joined(settings.train.device, needs_group=False))
        stack.enter_context(logs.console(speak=ranks.is_main))
        (source,), cache = ranks.together(partial(locate, settings.data.test, "valid")), cache_of(settings.data)
        sampling.warn_of_idle_settings()
        if _is_within(out, settings.data.test[0].path) or out.resolve() in {file.resolve() for file in source.files}:
            raise InputError(f"{out} is part of --data. Set --out to a new file outside it.")
        generator = ranks.together(lambda: Generator(Saved.find(model, settings), settings, raw, ranks=ranks))
        read = partial(generator.prompter.read, source, cache)
        total, prompts_digest = ranks.on_main(lambda: _survey(read(), str(source), generator, raw))
        facts = (
            asdict(sampling),
            None if sampling.is_greedy else seed,
            settings.model.config,
            generator.dtype,
            prompts_digest,
        )
        key = ranks.on_main(lambda: digest(content_key(source, cache), generator.saved.fingerprint(cache), *facts))
        file = _Predictions(out)
        stack.callback(file.close)
        if (done := ranks.on_main(partial(file.open, key, read, overwrite))) == total:
            return log.info("%s already has all %s predictions.", out, f"{total:,}")
        if done:
            log.info("Resuming after row %s.", f"{done:,}")
        sampler = ranks.together(generator.load)
        hardware.tune_allocator(generator.device)
        numbers = range(done + ranks.rank, total, ranks.world_size)
        prompts, again = tee(read(numbers))
        requests = (Request(each.ids, seed_for(seed, number)) for number, each in zip(numbers, again, strict=False))
        replies = sampler.sample(requests, sampling)
        # Replies come first, so that the sampler reaches its end.
        own = ((prompt.fields, reply) for reply, prompt in zip(replies, prompts, strict=False))
        counts: Counter[str] = Counter()
        tally = stack.enter_context(closing(Tally(done, total))) if ranks.is_main else None
        for fields, reply in _in_file_order(own, ranks):
            if tally:
                file.write(fields | {FIELD: reply.text if reply.ids else None})
                tally.add(len(reply.ids))
                counts["cut"] += bool(reply.ids) and not reply.ended
        if counts["cut"]:
            log.warning("%s replies were cut short by --max-tokens or the model's context.", f"{counts['cut']:,}")
        log.info("The predictions are in %s", out)


def _is_within(file: Path, source: str) -> bool:
    """Whether a folder or a glob would take this file in."""
    return file.resolve().is_relative_to(Path(source).resolve()) or file.match(str(Path(source).absolute()))


def _survey(prompts: Iterator[Prompt], name: str, generator: Generator, raw: bool) -> tuple[int, str]:
    """The number of rows and a digest of their prompts. So every row is checked before any weight is loaded."""
    total, running, has_text = 0, "", False
    for prompt in surveyed(prompts, generator.context, "get a null prediction"):
        if FIELD in prompt.fields:
            raise InputError(f"{prompt.place}: the row has a {FIELD} already, which would be lost. Rename that field.")
        total, running, has_text = total + 1, digest(running, prompt.ids), has_text or prompt.is_plain_text
    if not total:
        raise InputError(f"{name} is empty. Point to a file with rows in it.")
    if raw and not has_text:
        raise InputError("--raw is for rows of plain text. Leave it out, or give the source columns: {text: FIELD}.")
    generator.prompter.report_unread()
    return total, running


def _in_file_order(own: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    """All ranks' results, of rows that were dealt out in turn."""
    if ranks.world_size == 1:
        yield from own
    while any(rounds := ranks.each(lambda: list(islice(own, ROWS_IN_A_ROUND)))):
        yield from filter(None, chain.from_iterable(zip_longest(*rounds)))


class _Predictions:
    """The output, which grows a row at a time."""

    def __init__(self, path: Path) -> None:
        self._path, self._note = path, path.with_name(f".{path.name}.treadle")
        self._file: BinaryIO | None = None

    def open(self, key: str, read: Callable[[], Iterator[Prompt]], overwrite: bool) -> int:
        """Returns how many rows it has."""
        path, note = self._path, json.dumps({"format_version": FORMAT_VERSION, "key": key})
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = file = path.open("a+b")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another predict is writing {path}. Wait for it, or set another --out.") from None
            if overwrite or not file.tell():
                file.truncate(0)
                write_text(self._note, note)
            elif not self._note.exists() or self._note.read_bytes() != note.encode():
                raise InputError(
                    f"{path} is not of this model, data and settings. Set another --out, or add --overwrite."
                )
            file.seek(0)
            done = end = 0
            for line, prompt in zip(file, read(), strict=False):
                if not line.endswith(b"\n"):  # a kill tore it
                    file.truncate(end)
                    break
                if not _is_of(line, prompt):
                    raise InputError(
                        f"{path}, line {done + 1} has been changed. Set another --out, or add --overwrite."
                    )
                done, end = done + 1, end + len(line)
        return done

    def write(self, row: dict[str, Any]) -> None:
        assert self._file
        with writing(self._path):
            self._file.write(_line(row))
            self._file.flush()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # a failed write has been reported
                self._file.close()


def _line(row: dict[str, Any]) -> bytes:
    text = json.dumps(json.loads(json.dumps(row, default=str), parse_constant=lambda nan: None), ensure_ascii=False)
    # `str.splitlines` would end a line at each of these.
    return (
        text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}).encode(errors="backslashreplace")
        + b"\n"
    )


def _is_of(line: bytes, prompt: Prompt) -> bool:
    return line.startswith(_line(prompt.fields | {FIELD: 0}).removesuffix(b"0}\n"))
