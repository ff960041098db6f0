"""The interactive loop of `treadle chat`."""

import sys
from contextlib import suppress

from treadle.errors import InputError, printable
from treadle.inference.chat import Chat
from treadle.metrics import logs


def talk(chat: Chat, images: list[str]) -> None:
    """Read messages from standard input and stream the model's replies, until the user leaves.

    `images` go with the first message, and `/image FILE` adds one to the next.
    """
    chat.message("", images)  # A bad picture is named before the weights load.
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its line editing and history)
    with logs.console():
        chat.generator.load()
    if not chat.generator.is_chat:
        print("This model does not chat: it continues each line.", file=sys.stderr)
    print("/clear starts again, Ctrl-C cuts a reply short, and /exit or Ctrl-D leaves.", file=sys.stderr)
    if sees := chat.generator.saved.chat_format.processor:
        print("/image FILE shows a picture with your next message.", file=sys.stderr)
    while True:
        try:
            text = input("> " if is_terminal else "")
        except (EOFError, KeyboardInterrupt):
            print(end="\n" * is_terminal)
            return
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip() == "/clear":
            chat.turns.clear()
            images = []
        elif sees and text.lstrip().startswith("/image "):
            images = [*images, *_usable_picture(chat, text.strip().removeprefix("/image").strip(" '\""))]
        elif text.strip() and _answer(chat, text, images):
            images = []


def _usable_picture(chat: Chat, file: str) -> list[str]:
    """Return the file in a list if the model can be shown it. Otherwise print why not, and return an empty list."""
    try:
        chat.message("", [file])
    except InputError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return []
    return [file]


def _answer(chat: Chat, text: str, images: list[str]) -> bool:
    """Stream the reply to a message, and return whether the two have joined the conversation."""
    has_answered = False
    try:
        chat.say(text, lambda piece: print(printable(piece), end="", flush=True), images)
        has_answered = True
    except KeyboardInterrupt:
        print("\nCut short, and left out of the conversation.", end="", file=sys.stderr)
    except InputError as error:
        print(printable(f"Error: {error}"), end="", file=sys.stderr)
    print(flush=True)
    return has_answered
