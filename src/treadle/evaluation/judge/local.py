"""A judge's model that runs in this process, through the engine, and is held to the schema of a verdict."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from treadle.data.store.encoding import cache_of
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.evaluation.judge.answerer import Answer
from treadle.evaluation.judge.questions import answer_schema
from treadle.evaluation.judge.settings import JudgeSettings
from treadle.files import seed_for
from treadle.inference.constraints import check_tokenizer
from treadle.inference.generation import Generator
from treadle.inference.reply_shape import ReplyShape
from treadle.inference.sampler import Request, Sampling
from treadle.inference.saved import Saved
from treadle.model.loading.weights import build_empty
from treadle.recipe import Recipe


class LocalModel:
    """An `Answerer` of which each rank holds a whole copy, on the device and in the precision that `recipe` names."""

    def __init__(self, settings: JudgeSettings, file: Path, recipe: Recipe) -> None:
        self._settings, self._file, self._cache = settings, file, cache_of(recipe.data)
        self._recipe = Recipe.from_dict(
            {
                "model": {"revisions": recipe.model.revisions, "trust_remote_code": recipe.model.trust_remote_code},
                "train": {"device": recipe.train.device, "precision": recipe.train.precision},
            }
        )

    @cached_property
    def identity(self) -> object:
        saved, tokenizer = self._saved, self._saved.tokenizer
        chats = saved.is_chat, tokenizer.chat_template, saved.chat_format.settings.to_dict(), tokenizer.get_vocab()
        return saved.fingerprint(self._cache), saved.metadata.config, chats, str(self._generator.dtype), saved.in_4bit

    @property
    def special_tokens(self) -> Sequence[str]:
        return list(self._saved.tokenizer.get_added_vocab())

    def parameters(self) -> int:
        """Return the number of the model's parameters, without loading them."""
        return build_empty(self._saved.config, self._saved.trust_remote_code).num_parameters()

    def check(self, trial: str, has_answered: bool) -> None:
        """Check that the rubric fits the model, and then load the weights, so that a lack of memory shows early."""
        check_tokenizer(self._saved.chat_format, self._sampling.shape)
        self._generator.encode(trial, f"{self._file}: the judge's prompt, even around a short reply,")
        self._generator.load()

    def answer(self, questions: Sequence[str], trial: str, keep: Callable[[str, Answer], None]) -> None:
        generator, requests = self._generator, {}
        for question in questions:
            ids = generator.encode(question, fits=False)
            if generator.context and len(ids) >= generator.context:
                keep(question, Answer(failure=f"its prompt has {len(ids):,} tokens, and fills the judge's context"))
            else:
                requests[question] = Request(ids, seed_for(question))
        for reply, question in zip(generator.sampler.sample(requests.values(), self._sampling), requests, strict=True):
            keep(question, Answer(reply.content, is_cut_off=not reply.ended))

    @cached_property
    def _saved(self) -> Saved:
        beside = self._file.parent / Path(self._settings.model).expanduser()
        try:
            return Saved.find(beside if beside.exists() else self._settings.model, self._recipe)
        except InputError as error:
            raise InputError(f"{self._file}: {error} If a server has this model, add the judge's address.") from None

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self._saved, self._recipe, ranks=Ranks())  # It takes this rank's device, and works alone.

    @cached_property
    def _sampling(self) -> Sampling:
        shape = ReplyShape.of_schema(answer_schema(self._settings), f"{self._file}: the verdicts")
        return Sampling(self._settings.max_tokens, self._settings.temperature or 0.0, shape=shape)
