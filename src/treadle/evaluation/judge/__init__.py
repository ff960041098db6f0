"""A judge: a language model that scores replies by a rubric, as a metric or a reward. Its scores are model-labelled."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from treadle.data.store.encoding import cache_of
from treadle.data.store.prompts import Prompt
from treadle.errors import InputError, MetricError
from treadle.evaluation.judge.answerer import Answer, Answerer
from treadle.evaluation.judge.local import LocalModel
from treadle.evaluation.judge.questions import RULES_VERSION, Questions, answer_schema, verdict_in
from treadle.evaluation.judge.remote import RemoteModel
from treadle.evaluation.judge.settings import OF_REQUESTS, read_settings
from treadle.evaluation.judge.verdict_cache import VerdictCache
from treadle.files import digest
from treadle.inference.sampler import Reply
from treadle.recipe import Recipe
from treadle.user_code import judge_file

log = logging.getLogger(__name__)

MOST_BLIND_PROMPTS = 32  # A judge that gives no readable verdict for so many prompts in a row is stopped.


class Judge:
    """The judge that a file describes. Making one only reads that file."""

    def __init__(self, file: Path, recipe: Recipe) -> None:
        """`recipe` says where the cache is, and on which device and in which precision a local model runs."""
        self.file, self.settings, self._cache_folder = file, read_settings(file), cache_of(recipe.data)
        self.model: Answerer = (
            RemoteModel(self.settings, file) if self.settings.address else LocalModel(self.settings, file, recipe)
        )
        self._is_ready = self._has_read = self._has_warned = False
        self._blind: dict[str, str] = {}  # the questions since the last readable verdict, each with its row's place

    @property
    def definition(self) -> str:
        """A digest of everything that decides this judge's scores. It holds no path, so the files may move."""
        settings = self.settings.model_dump(exclude={*OF_REQUESTS, "model", "address"})
        return digest(RULES_VERSION, settings, list(self.settings.scores), self.model.identity)

    def objection(self, prompt: Prompt) -> str | None:
        """Return the reason why this judge can't score the row, or None if it can."""
        return "the row has no reply" if self.settings.reference and not prompt.reference.strip() else None

    def prepare(self) -> None:
        """Raise InputError unless the judge works. This asks an address one question, or loads a local model."""
        if self._is_ready:
            return
        passed = "This judge has passed its check."  # The cache holds this as it would hold a question.
        try:
            self.model.check(self._questions.trial(), bool(self._cache.find([passed])))
            self._cache.keep(passed, None)
        except MetricError as error:
            raise InputError(str(error)) from None
        place = (
            f"at {self.settings.address}, which is sent the prompts and replies" if self.settings.address else "here"
        )
        log.info("The scores of %s are model-labelled, by %s %s.", self.file.stem, self.settings.model, place)
        self._is_ready = True

    def score(self, rows: Sequence[tuple[Prompt, Reply]]) -> list[float | None]:
        """Return each reply's score, or None if its verdict can't be read. No question is asked twice."""
        self.prepare()
        questions = [self._questions.about(prompt, reply) for prompt, reply in rows]
        verdicts, faults = self._cache.find(questions), dict[str, str]()

        def keep(question: str, answer: Answer) -> None:
            verdict, faults[question] = self._verdict(answer), _fault(answer)
            verdicts[question] = None if answer.failure else self._cache.keep(question, verdict)

        if new := [question for question in dict.fromkeys(questions) if question not in verdicts]:
            self.model.answer(new, self._questions.trial(), keep)
        unreadable = {each: row[0].place for each, row in zip(questions, rows, strict=True) if verdicts[each] is None}
        self._blind = self._blind | unreadable if len(unreadable) == len(verdicts) else {}
        self._has_read |= not self._blind
        if unreadable:
            question, place = next(iter(unreadable.items()))
            self._note_unreadable(place, faults.get(question, "it was cached as unreadable"))
        return [self.settings.scores.get(verdicts[question] or "") for question in questions]

    def _verdict(self, answer: Answer) -> str | None:
        return None if answer.failure or answer.is_cut_off else verdict_in(answer.text, self.settings)

    def _note_unreadable(self, place: str, fault: str) -> None:
        """Warn of the first unreadable verdict, and raise MetricError if the judge seems unable to give any other."""
        if len(set(self._blind.values())) >= MOST_BLIND_PROMPTS or not (self._has_read or self._passes_trial()):
            self._cache.forget_unreadable(self._blind)  # Once the judge is mended, they must be asked again.
            raise MetricError(
                f"{self.file}: none of the judge's latest verdicts can be read. For {place}, {fault}. Raise its "
                "max_tokens, shorten its rubric, or use another model."
            )
        if not self._has_warned:
            message = "A verdict of %s can't be read: for %s, %s. Such samples are counted, and left out."
            log.warning(message, self.file.stem, place, fault)
            self._has_warned = True

    def _passes_trial(self) -> bool:
        trial, answers = self._questions.trial(), list[Answer]()
        self.model.answer([trial], trial, lambda _, answer: answers.append(answer))
        return self._verdict(answers[0]) is not None

    @cached_property
    def _questions(self) -> Questions:
        return Questions(self.settings, self.model.special_tokens)

    @cached_property
    def _cache(self) -> VerdictCache:
        settings = self.settings
        asking = answer_schema(settings), settings.max_tokens, settings.temperature
        return VerdictCache(self._cache_folder, digest(RULES_VERSION, self.model.identity, asking))


def _fault(answer: Answer) -> str:
    """Return what to tell the user about an answer, should it have no verdict."""
    return answer.failure or ("its answer was cut off" if answer.is_cut_off else f"it answered {answer.text!r:.80}")


def parameters_of_judges(names: Iterable[str], recipe: Recipe) -> int:
    """Return the number of parameters that each rank holds for the local judges among some metrics and rewards."""
    models = (Judge(file, recipe).model for file in map(judge_file, names) if file)
    return sum(model.parameters() for model in models if isinstance(model, LocalModel))
