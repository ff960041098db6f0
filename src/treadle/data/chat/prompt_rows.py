"""Writing a prompt as the fields of a row of data, so that a reply to it can later be trained on."""

from typing import Any

from treadle.data.chat.chat_format import ChatFormat
from treadle.data.chat.messages import as_message
from treadle.data.formats.shapes import Chat
from treadle.data.formats.template_args import TEMPLATE_ARGS
from treadle.data.formats.turns import Turn


def as_prompt_row(chat: Chat, chat_format: ChatFormat) -> dict[str, Any] | None:
    """Return the fields that are read as this very prompt, or None if no row could say it.

    They include the system prompt and the template arguments that the chat format adds, since the model that is trained
    on the row may not have those.
    """
    turns, settings, is_current = chat.turns, chat_format.settings, chat_format.version > 2
    is_one_question = [turn.role for turn in turns] in (["user"], ["system", "user"])
    is_templated = is_one_question and chat_format.template.as_templated_prompt(turns[-1].content)
    # In a row's prompt, a last turn of the assistant is the start of the reply. Earlier token stores had other rules.
    ends_in_reply = turns and turns[-1].role == "assistant"
    if (ends_in_reply and not (is_current and turns[-1].is_context)) or (is_templated and not is_current):
        return None
    if settings.system and not is_templated and not (turns and turns[0].role == "system"):
        turns = [Turn("system", settings.system), *turns]
    optional = {"tools": chat.tools, TEMPLATE_ARGS: {**settings.template_args, **chat.template_args}}
    return {"prompt": list(map(as_message, turns))} | {name: value for name, value in optional.items() if value}
