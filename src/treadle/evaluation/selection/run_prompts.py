"""Recovering the prompts of rollouts that hold only their last turn, as those of format 1 do.

The prompts are read again from the run's training data, once its fingerprint has shown that it is unchanged.
"""

import json
import sqlite3
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from treadle.checkpoint.metadata import ModelMetadata
from treadle.checkpoint.run_folder import RunFolder
from treadle.checkpoint.shards import newest_checkpoint
from treadle.data.chat.chat_format import ChatFormat, ChatSettings
from treadle.data.chat.messages import as_message
from treadle.data.chat.tokenizer import load_tokenizer, with_plain_template
from treadle.data.formats.turns import Call, Turn
from treadle.data.kinds import Prompts
from treadle.data.sources.locating import Located, locate
from treadle.data.store.encoding import Encoder
from treadle.data.store.prompt_store import open_prompts
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.files import digest
from treadle.metrics import logs
from treadle.recipe import Recipe


class RunPrompts:
    """The prompts of a run's training data, in a temporary database."""

    def __init__(self, run: Path, data: Any) -> None:
        """Read the run's prompts. `data` takes the place of the run's `data.train`, if the files have moved."""
        lacking = f"The rollouts of {run} hold only the last turn of each prompt"
        if not (checkpoint := newest_checkpoint(RunFolder(run).checkpoints, Ranks())):
            raise InputError(f"{lacking}, and there is no checkpoint to say what the rest was. Use `treadle predict`.")
        with logs.console(speak=False), TemporaryDirectory() as cache:
            recipe = Recipe.from_dict(checkpoint.state["recipe"]).replace({"data.cache": cache})
            sources = _training_sources(run, recipe, data, lacking)
            metadata = ModelMetadata.read(checkpoint.path)
            tokenizer = with_plain_template(load_tokenizer(checkpoint.path), metadata)
            version = checkpoint.state.get("token_store", 1)
            self._format = ChatFormat(tokenizer, ChatSettings.stored_in(metadata).under(recipe), version)
            is_chat = bool(tokenizer.chat_template)
            prompter = Prompts.prompter(self._format, len(tokenizer), is_chat, recipe.data)
            encoder = Encoder(self._format, recipe.data)
            stored = [part.fingerprint for source in sources for part in open_prompts(source, prompter, encoder)]
            if digest(stored) != checkpoint.state["fingerprints"]["data.train"]:
                raise InputError(f"{lacking}, and {sources[0]} is not what it trained on. Name that with --data FILE.")
            self._database = sqlite3.connect("")
            self._database.execute("CREATE TABLE prompts (key, fields, UNIQUE (key, fields))")
            for source in sources:
                self._database.executemany(
                    "INSERT OR IGNORE INTO prompts VALUES (?, ?)",
                    (
                        (_key(prompt.summary), json.dumps(prompt.as_row))
                        for prompt in prompter.read(source, Path(cache))
                    ),
                )
            probe = self._format.written_calls([Call("find", {})]) or ""
            self._lost_calls = bool(self._format.reader(is_chat=True).hidden.search(probe))

    def recover(self, rollout: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        """Return the fields of a rollout's prompt as JSON, or None if they are in doubt, and its reply as a turn."""
        found = self._database.execute("SELECT fields FROM prompts WHERE key = ? LIMIT 2", [_key(rollout)]).fetchall()
        fields = json.loads(found[0][0]) if len(found) == 1 else None
        tools = (fields or {}).get("tools", ())
        reply = self._format.reader(is_chat=True).read(str(rollout["reply"]), tools=tools)
        # The stored text has no special tokens, with which some templates mark a tool call.
        is_known = fields and not (tools and self._lost_calls)
        message = as_message(Turn("assistant", reply.content, reply.reasoning, reply.calls))
        return found[0][0] if is_known else None, message

    def close(self) -> None:
        self._database.close()


def _training_sources(run: Path, recipe: Recipe, data: Any, lacking: str) -> list[Located]:
    """Locate the run's training data, where `data` or else the run's recipe says that it is."""
    if data is not None:
        sources = recipe.replace({"data.train": data}).data.train
        # A bare path keeps the columns and rows that the run gave its source.
        if len(sources) == len(recipe.data.train):
            pairs = zip(sources, recipe.data.train, strict=True)
            sources = [
                new.model_copy(update={"columns": new.columns or old.columns, "rows": new.rows or old.rows})
                for new, old in pairs
            ]
        return locate(sources, "train")
    try:
        return locate(Recipe.load(RunFolder(run).recipe).data.train, "train")
    except InputError as error:
        raise InputError(f"{lacking}, so its training data is needed. {error} Name it with --data FILE.") from None


def _key(summary: dict[str, Any]) -> str:
    """Return what a rollout and its row have in common. The file's name is left out, as it may have changed."""
    return digest(str(summary["place"]).rpartition(", ")[2], summary.get("prompt"))
