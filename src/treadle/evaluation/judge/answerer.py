"""What a judge needs of the model that answers its questions, whether that is local or at an address."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class Answer(NamedTuple):
    """A model's answer to one question, or the reason why it gave none."""

    text: str = ""
    is_cut_off: bool = False
    failure: str | None = None  # such as "the request timed out"; an answer that failed is never cached


class Answerer(Protocol):
    """A model that answers a judge's questions."""

    @property
    def identity(self) -> object:
        """A value that changes whenever the model does, as far as that can be known."""

    @property
    def special_tokens(self) -> Sequence[str]:
        """The tokens that the model's tokenizer reads as markup, if they are known."""

    def check(self, trial: str, has_answered: bool) -> None:
        """Raise a TreadleError if the model can't be used. `has_answered` says that it passed this check before."""

    def answer(self, questions: Sequence[str], trial: str, keep: Callable[[str, Answer], None]) -> None:
        """Call `keep` with each question and its answer as soon as that arrives, perhaps from another thread.

        `trial` is a question that a working model can always answer. Raise MetricError for a lasting failure.
        """
