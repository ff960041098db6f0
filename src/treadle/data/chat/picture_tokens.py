"""Writing a chat's pictures into its text: first the template's placeholders, and then the processor's tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from treadle.data.chat.turn_spans import Rendered, Span
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import Turn
from treadle.errors import InputError
from treadle.pictures.decoding import Picture
from treadle.pictures.processor import PictureProcessor
from treadle.wording import counted


def pictures_of(turns: Sequence[Turn]) -> tuple[Picture, ...]:
    return tuple(picture for turn in turns for picture in turn.pictures)


def expanded(rendered: Rendered, chat: Chat, processor: PictureProcessor) -> Rendered:
    """Return a rendered chat with each placeholder replaced by its picture's tokens, none of which is a target.

    This works on the text and not on the ids, because a line break of the processor's may join one of the template's.
    """
    pictures, placeholder = pictures_of(chat.turns), processor.placeholder
    *before, last = pieces = rendered.text.split(placeholder)
    if len(before) != len(pictures) or any(processor.image_token in piece for piece in pieces):
        problem = (
            "the chat template leaves some out. Put them into a user's turn"
            if len(before) < len(pictures)
            else f"its text spells the model's own token for one, {processor.image_token}. Remove that"
        )
        raise InputError(f"{chat.place}: the chat has {counted(len(pictures), 'picture')}, and {problem}.")
    if pictures[1:] and not processor.takes_several:
        raise InputError(
            f"{chat.place}: the chat has {len(pictures)} pictures, and this model can be given only one picture in a "
            "chat, as its processor prepares several in another way. Join them into one, or remove all but one."
        )
    texts = [processor.expansion(each.width, each.height).text for each in pictures]
    starts = [end - len(placeholder) for end in accumulate(len(piece) + len(placeholder) for piece in before)]
    growths = [0, *accumulate(len(text) - len(placeholder) for text in texts)]

    def moved(position: int) -> int:
        return position + growths[bisect_left(starts, position)]

    spans = [span._replace(start=moved(span.start), stop=moved(span.stop)) for span in rendered.spans]
    spans += [Span(-1, moved(at), moved(at) + len(text), False) for at, text in zip(starts, texts, strict=True)]
    return replace(
        rendered,
        text="".join(piece + text for piece, text in zip(before, texts, strict=True)) + last,
        spans=spans,
        prompt_ends={turn: moved(end) for turn, end in rendered.prompt_ends.items()},
    )
