"""Unicode normalisation and word boundaries, so that answers can be compared in any writing system."""

import re
import unicodedata

# The scripts in which no space ends a word, as ranges for a pattern. Korean has spaces, but joins particles to words.
UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar and Khmer
    "\u3005-\u3007\u3040-\u31ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"  # Chinese and Japanese
    "\u1100-\u11ff\uac00-\ud7af"  # Korean
)
# This pattern matches a letter that can't be a mathematical variable: a letter or combining mark of a script that uses
# spaces, other than ASCII and Greek.
PROSE_LETTER = r"(?:(?!\d)[\xc0-\xd6\xd8-\xf6\xf8-\u036f\u0400-\u0dff\u10a0-\u10ff\u1200-\u137f\u1e00-\u1eff])"
_UNSPACED = re.compile(f"[{UNSPACED}]")
_INSIDE_A_NUMBER = re.compile(  # matches at a position that would cut 4.5, 1,400 or -4
    r"(?<=\d)(?:\.\d|,\d{3}(?!\d))|(?<=\d\.)\d|(?<=\d,)\d{3}(?!\d)"
    rf"|(?<=[-\N{{MINUS SIGN}}])(?<![^\W{UNSPACED}].)(?<!--)\d"
)
_PLAIN_SYMBOLS = {
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # the full-width forms of ASCII
    **{
        ord(fraction): " " + unicodedata.normalize("NFKC", fraction).replace("\N{FRACTION SLASH}", "/")
        for fraction in "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
    },
    ord("\N{FULLWIDTH COMMA}"): ", ",
    ord("\N{MINUS SIGN}"): "-",
    ord("\N{EN DASH}"): "-",
}


def composed(text: str) -> str:
    """Return the text in NFC, in which an accented letter has one spelling."""
    return unicodedata.normalize("NFC", text)


def with_plain_symbols(text: str) -> str:
    """Return the text with its digits, signs and fractions in ASCII. NFKC would also turn 2³ into 23."""
    return composed(text).translate(_PLAIN_SYMBOLS)


def has_whole_words(text: str, words: str) -> bool:
    """Return whether `words` occurs in the text other than as part of a longer word or number."""
    start = text.find(words)
    while start >= 0 and not (_is_boundary(text, start) and _is_boundary(text, start + len(words))):
        start = text.find(words, start + 1)
    return start >= 0


def _is_boundary(text: str, position: int) -> bool:
    if position in (0, len(text)):
        return True
    return not (all(map(_is_in_word, text[position - 1 : position + 1])) or _INSIDE_A_NUMBER.match(text, position))


def _is_in_word(character: str) -> bool:
    """Return whether a character is a digit, or part of a word in a script that separates words with spaces.

    Combining marks count, because the vowels of Hindi and related scripts are marks.
    """
    is_letter_or_digit = unicodedata.category(character)[0] in "LMN"
    return character.isdecimal() or (is_letter_or_digit and not _UNSPACED.match(character))
