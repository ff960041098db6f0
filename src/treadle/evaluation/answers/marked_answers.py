"""Finding the answer that a worked solution marks as its final one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from treadle.evaluation.answers.scripts import PROSE_LETTER, UNSPACED

# These words are mathematics rather than prose: plain text uses them where LaTeX has a command.
MATH_WORDS = r"(?:pi|sqrt|log|ln|exp|mod|(?:arc)?(?:sin|cos|tan|cot|csc)h?|squared|cubed|infinity)"

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*(?:(?P<brace>\{)|(?P<bare>[^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_PARTS = re.compile(r"(?:[ $,;{}]|\\[(), ]|\\q?quad|\\text|and|or|[a-zA-Z](?:_\{?\w\}?)? ?=){0,20}")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(?P<answer>[^\n]+)")
_NUMBERED_HEADING = re.compile(r"\**\d+[.):]\**(?:\s+\S.*)?")
_LIST_ITEM = re.compile(r"(?m)^[ *]*\d+[.)]\** +\S")
_TAGS = re.compile(r"<answer>(?P<answer>(?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_STATEMENT = re.compile(
    r"(?:\banswer is\b|\banswer\**:|答案[是为為:]|答えは)[:*\s]*"
    r"(?P<answer>[^\n。]{1,200}?)(?:\.\**(?=\s|\Z)|(?=[\n。])|\Z)",
    re.IGNORECASE,
)
_LATEX = re.compile(r"\\(?:text\w*|mbox|math\w+|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_NO_WORD = re.compile(rf"\b(?:{MATH_WORDS}|and|or)\b")
_WORDS = re.compile(
    rf"[{UNSPACED}]|{PROSE_LETTER}|\b(?:[Ss]o|[Ii][st]|of|to)\s|\b[^\W\d_]{{2,}}\s+[^\W\d_]{{2}}"
    r"|(?<![\w^])[^\W\d_]{3,}(?:[:,]\s|\s+(?:[\w$]|-\d))|[\w$%]\s+[^\W\d_]{3}"
)


class Marked(NamedTuple):
    """An answer that a text marks as final."""

    end: int  # the position in the text at which the answer ends
    answer: str
    is_boxed: bool = False


def marked_answer(text: str) -> Marked | None:
    r"""Return the last answer in \boxed{}, after #### or in <answer> tags, or else after words such as "answer is"."""
    marks = [*_boxed(text), *_after_hashes(text), *(Marked(tag.end(), tag["answer"]) for tag in _TAGS.finditer(text))]
    last = max(marks or _stated(text), key=lambda mark: mark.end, default=None)
    if last is None or last.is_boxed:
        return last
    return next(_boxed(last.answer), last._replace(answer=last.answer.strip()))


def is_prose(text: str) -> bool:
    """Return whether the text contains ordinary words, and so is more than a formula."""
    return bool(_WORDS.search(_NO_WORD.sub("+", _LATEX.sub("+", text))))


def _boxed(text: str) -> Iterator[Marked]:
    r"""Yield the last boxed answer, if there is one. Adjacent boxes, as in \boxed{2} or \boxed{3}, form one answer."""
    parts: dict[str, None] = {}
    end = 0
    while box := _BOX.search(text, end):
        closing = _closing_brace(text, box.end()) if box["brace"] else box.end()
        if closing is None:
            break
        if content := (box["bare"] or text[box.end() : closing]).strip():  # an empty box only repeats the prompt
            parts = parts if _BETWEEN_PARTS.fullmatch(text, end, box.start()) else {}
            parts[content], last_end = None, closing
        end = closing
    if parts:
        yield Marked(last_end, ", ".join(parts), is_boxed=True)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _after_hashes(text: str) -> Iterator[Marked]:
    """Yield each answer that follows ####, as in GSM8K.

    Markdown headings begin in the same way. They are told apart by their words, and by having text below them.
    """
    text = text.rstrip()
    for line in _HASHES.finditer(text):
        answer = line["answer"].strip()
        is_heading = is_prose(answer) or _NUMBERED_HEADING.fullmatch(answer) or not re.search(r"[\d\\]", answer)
        if line.end() == len(text) or _is_one_quantity(answer) or not is_heading:
            yield Marked(line.end(), answer)


def _stated(text: str) -> Iterator[Marked]:
    """Yield each answer that follows words such as "the answer is".

    A statement that goes on to calculate is skipped, because it is only the start of a solution.
    """
    for statement in _STATEMENT.finditer(text):
        if _LIST_ITEM.match(text, max(statement.start(), text.rfind("\n", *statement.span()) + 1)):
            continue  # numbered steps follow
        answer = statement["answer"].strip("* \r")
        is_formula = not is_prose(answer) and re.search(r"[\d\\$]", answer) and not re.search(r"\d.*=", answer)
        if is_formula or _is_one_quantity(answer):
            yield Marked(statement.end(), answer)


def _is_one_quantity(text: str) -> bool:
    """Return whether the text is one number with at most a unit, such as $18 or 18 eggs."""
    return bool(re.fullmatch(r"[-$€£]*\d(?:[\d,.]*\d)? ?[a-z" + UNSPACED + "]*", text))
