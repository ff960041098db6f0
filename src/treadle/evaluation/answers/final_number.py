r"""The `final_number` metric, which reads a text's final answer as a number.

A digit within other mathematics, as in 5\sqrt{2} or 4:30, does not count as a number.
"""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from treadle.evaluation.answers.marked_answers import MATH_WORDS, is_prose, marked_answer
from treadle.evaluation.answers.scripts import PROSE_LETTER, UNSPACED, with_plain_symbols

LONGEST_NUMBER = 1000  # in characters

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "億": 8}
_SCALE = "|".join(_SCALES)
_SHORT_UNITS = "[ckmn]m|[km]g|m[lLs]|[kmr]p[hm]|ft|in|yd|mi|lbs?|oz|hrs?|min|sec|[kKMGT]B|k[WJ]h?|Hz|st|nd|rd|th|[ap]m"
_LETTER = rf"(?:[^\W\d_²³{UNSPACED}]|{PROSE_LETTER})"
_POWER = r"(?:\^\{?[23]\}?|[²³])"

# These rewrite LaTeX, Markdown and typography as plain text, in this order.
_PLAIN_TEXT_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?:\b[Nn]egative |负|負|マイナス)(?=\d)", "-"),
        (r"<<[^<>\n]*>>|</?[a-z]+>|<\|\w+\|>", " "),  # GSM8K's calculations, and tags
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\xa0\u2009\u202f])(?=\d{3})", ","),
        (r"\^\s*(?:\\circ|\{\\circ\})|\\degree|\\?%|°[CF]?|[℃℉]", " units "),
        (r"\\(?:text\w*|mbox|math(?:rm|bf)|boxed)\s*\{([^{}]*)\}", r" \1"),
        (r"\\(?:left|right|displaystyle|q?quad)(?![a-z])|\\end\{(?:align|equation)\w*\*?\}|\\[,;:! \\]|[~&]", " "),
        (r"\\[dt]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))", r" \1\2/\3\4"),
        (r"\\approx|≈|[-=]>|[→⇒]|\\(?:[Rr]ightarrow|implies)", "="),
        (r"(?<=[$€£])([\d.,]+)[kK](?=[ .,]|$)(?! ?[-+=$])", r"\1 thousand"),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\\?\$|\\[()\[\]]|[€£¥₹₩`\"“”]|\*\*+|__", ""),
        (r"(?<![\w)}])([*_])(-?[\d.,]+)\1", r"\2"),
        (r"(?:square|cube) root of", "sqrt"),
        (r"[^\S\n]+", " "),
    ]
]
# Words and punctuation divide a text into formulas. A word takes its hyphens and its power along, as in 5-day or cm^2.
_WORD = (
    rf"(?<![\\\d])(?<!{_LETTER})(?!(?:{MATH_WORDS}|{_SCALE})(?!{_LETTER}))(?:{_LETTER}+['\u2019]{_LETTER}+|{_LETTER}{{2,}})"
    rf"|(?<=\d)(?!{MATH_WORDS}|{_SCALE})(?:{_SHORT_UNITS}|{_LETTER}{{4,}})|{PROSE_LETTER}"
)
_DIVIDER = re.compile(
    rf"[-/]?(?:{_WORD})(?!{_LETTER}|\+){_POWER}?(?:[-.,:]| - )?|/?(?!{_SCALE})[{UNSPACED}]:?"
    r"|(?<![<>!])=|^ ?[-*+•>#]+ (?!\d+/)|[.:;?](?= |$)|\.\.\.|[\n。、—…「」]|\b[aAI] (?=\d)| \| |^\||\|$",
    re.MULTILINE,
)
_VALUE = re.compile(r"\d|\\(?:pi|infty|sqrt)|[π∞]")
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(
    rf"(?:(?P<minus>-) ?|\+)?(?:(?P<whole>\d+) (?=\d+/\d))?(?P<top>-?{_DECIMAL})(?: ?/ ?(?P<bottom>-?{_DECIMAL}))?"
    rf"(?: ?(?P<scale>{_SCALE}))?(?:(?P<gap> ?)(?P<unit>[mgshlLKCFVWAJN]){_POWER}?(?:/[sh]{_POWER}?)?| [ap]\.m)?"
)
_BRACKETED = re.compile(r"[(\[{][^()\[\]{}]*,")
_LIST_SEPARATOR = re.compile(r", |,(?!\d{3}(?!\d))|(?<=\d) (?=\d)| \(")
# These two patterns match the text before a number that is one of several, as in "2 or 3" or "5 feet 3 inches".
_ALTERNATIVES = re.compile(r"\d[ ,]*\b(?:or|and)\s(?:[a-z] ?=)? ?$")
_PARTS = re.compile(r"\d ?(?:to|out of|over|by|remainder|hours?|minutes?|feet|ft|pounds?|dollars?|years?)(?: and)? ?$")
_NAME_OR_ARITHMETIC = re.compile(r"\s*\\?[a-zA-Z]+(?:_\{?\w+\}?|\(\w+\))?\s*|(?:[^a-zA-Z]|\\(?:times|cdot|div)| x )*")


class Number(NamedTuple):
    """A number as it is written, with the multiplier of any word such as "million" that follows it."""

    written: Fraction
    scale: int  # 1 if no such word follows


def same_final_number(reply: str, reference: str) -> bool:
    """Return whether a reply's final number equals the reference's.

    A reply of "4 million" is also right for a reference of 4, as such a question asks how many millions there are.
    """
    given, wanted = final_number(reply), final_number(reference, is_reference=True)
    if given is None or wanted is None:
        return False
    return wanted.written * wanted.scale in (given.written * given.scale, given.written)


def final_number(text: str, *, is_reference: bool = False) -> Number | None:
    """Return the number that a text marks as its answer, or else its last number, or None if neither is clear.

    The rules are stricter for a reference, which must leave no doubt about which number is meant.
    """
    text = with_plain_symbols(text)
    marked = marked_answer(text)
    answer = marked.answer if marked else text.strip()
    is_formula = not is_prose(answer)
    for pattern, replacement in _PLAIN_TEXT_REWRITES:
        answer = pattern.sub(replacement, answer)
    is_whole_answer = is_formula and (marked or is_reference) and "\n" not in answer
    if is_whole_answer or (marked and marked.is_boxed):
        return _only_number(answer, is_reference)
    return _last_number(answer, is_reference, may_be_listed=not (is_formula or is_reference))


def _only_number(answer: str, is_reference: bool) -> Number | None:
    """Return the value of a formula that is a single number, or None if it is anything else.

    The number may have a unit after it, and a name or a calculation before it, as in "x = 5 cm".
    """
    *left_sides, value = re.split(r"(?<![<>!])=", answer)
    is_equation = not all(map(_NAME_OR_ARITHMETIC.fullmatch, left_sides[:1]))  # such as x + y = 5
    if (is_equation and is_reference) or any(re.search(r", |,\D|;|\b(?:or|and)\b", side) for side in left_sides[1:]):
        return None
    value = value.strip().removesuffix(".")
    formulas = [formula for formula in _DIVIDER.split(" " * 2 + value) if re.search(r"[^\s()]", formula)]
    if len(formulas) != 1 or re.match(rf"{_LETTER}+[-\d]", value):
        return None
    number = _NUMBER.fullmatch(re.sub(r"^\((.*)\)$|\($", r"\1", formulas[0].strip()).strip())
    return _value(number) if number and (number["gap"] or not number["unit"]) else None  # 2m may be a product


def _last_number(text: str, is_reference: bool, may_be_listed: bool) -> Number | None:
    """Return the value of the last formula in the text, or None if that is not a single number.

    With `may_be_listed`, the formula may be a list of numbers, of which the last counts.
    """
    formula = next((each for each in reversed(_DIVIDER.split(text)) if _VALUE.search(each)), None)
    if formula is None or len(formula) > LONGEST_NUMBER or _BRACKETED.search(formula):
        return None
    before, _, after = text.rpartition(formula.lstrip())
    is_one_of_several = _ALTERNATIVES.search(before[-100:]) or (is_reference and _PARTS.search(before[-100:]))
    if is_one_of_several and not after.startswith("="):
        return None
    formula = re.sub(r"^ ?[a-zA-Z], |[,;] (?:[a-zA-Z] ?)?$| I ?$| a $", "", formula)
    formula = re.sub(r"^[^\w\\.+^*/<>≤≥≠√±\N{MULTIPLICATION SIGN}÷-]+|[^\w+^*/\\-]+$", "", formula)
    number = _NUMBER.fullmatch(formula)
    if may_be_listed and not number and not re.search(r"[^\d\s,.(-]", formula):
        number = _NUMBER.fullmatch(_LIST_SEPARATOR.split(formula)[-1])
    return _value(number) if number else None


def _value(number: re.Match) -> Number | None:
    """Return the number that a match of `_NUMBER` spells, or None if it is too long or divides by zero."""
    if len(number[0]) > LONGEST_NUMBER:
        return None
    parts = number["whole"] or "0", number["top"], number["bottom"] or "1"
    whole, top, bottom = (Fraction(Decimal(re.sub("[, ]", "", part))) for part in parts)
    sign = -1 if number["minus"] else 1
    return Number(sign * (whole + top / bottom), 10 ** _SCALES.get(number["scale"], 0)) if bottom else None
