"""Putting the pictures that a row lists in its own columns at their places in the row's chat."""

import re
from dataclasses import replace

from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import PICTURE, PICTURE_TAG, Turn
from treadle.errors import InputError
from treadle.wording import counted

# LLaVA's data sets put a line break between the tag and the text, which a chat template writes itself if it wants one.
_TAG = re.compile(rf"{PICTURE_TAG}\n?|\n{PICTURE_TAG}\Z")


def with_listed_pictures(chat: Chat) -> Chat:
    """Return the chat with each of its `listed_pictures` in a turn.

    They fill the parts of type `image` that name no picture, or else the `<image>` tags. A chat with neither gets them
    at the start of its first question.
    """
    listed, turns = list(chat.listed_pictures or ()), chat.turns
    if chat.listed_pictures is not None and not any(turn.pictures for turn in turns):
        turns = [turn if turn.role == "assistant" else _with_tags_as_pictures(turn) for turn in turns]
    if listed and not any(turn.pictures for turn in turns):
        turns = _with_pictures_first(turns, len(listed), chat.place)
    own = [each for turn in turns for each in turn.pictures]
    if (places := sum(each is None for each in own)) != len(listed) and (places or len(own) != len(listed)):
        raise InputError(
            f"{chat.place}: the row lists {counted(len(listed), 'picture')}, and its chat has "
            f"{counted(places, 'place')} for one. Give each picture one {PICTURE_TAG} tag or one part of type image."
        )
    if any(turn.pictures and turn.role == "assistant" for turn in turns):
        raise InputError(f"{chat.place}: a reply has a picture, and the model writes only text. Move or remove it.")
    rest = iter(listed)
    turns = [replace(turn, pictures=tuple(next(rest) if p is None else p for p in turn.pictures)) for turn in turns]
    return replace(chat, turns=turns, listed_pictures=None)


def _with_tags_as_pictures(turn: Turn) -> Turn:
    content, count = _TAG.subn(PICTURE, turn.content.replace(PICTURE, " "))
    return replace(turn, content=content, pictures=(None,) * count) if count else turn


def _with_pictures_first(turns: list[Turn], count: int, place: str) -> list[Turn]:
    """Return the turns with places for `count` pictures before the text of the first question."""
    if (first := next((at for at, turn in enumerate(turns) if turn.role == "user"), None)) is None:
        raise InputError(f"{place}: the row has pictures, and no turn of a user to hold them. Add one.")
    turn = turns[first]
    parts = tuple((start + count, stop + count, trained) for start, stop, trained in turn.parts)
    content = PICTURE * count + turn.content.replace(PICTURE, " ")
    return [*turns[:first], replace(turn, content=content, pictures=(None,) * count, parts=parts), *turns[first + 1 :]]
