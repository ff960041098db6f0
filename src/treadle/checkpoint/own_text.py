"""The file in which a ternary run keeps the float model's own text.

Another device or precision would write other samples, so a resumed run reads the text from this file. A checkpoint
holds only a fingerprint of the text.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from treadle.checkpoint.run_folder import RunFolder
from treadle.distributed.ranks import Ranks
from treadle.files import replacing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class OwnText:
    """The first samples that a float model has written for its ternary run."""

    tokens: np.ndarray  # the token ids of the samples end to end, as int32
    samples: int

    @classmethod
    def empty(cls) -> "OwnText":
        return cls(np.zeros(0, "<i4"), 0)

    @classmethod
    def read(cls, folder: RunFolder, ranks: Ranks) -> "OwnText":
        """Return on every rank the text that a run has kept. It is empty if the file is missing or unreadable."""
        file = folder.own_text
        try:
            stored = load(ranks.from_main(lambda: file.read_bytes() if file.is_file() else b""))
            return cls(stored["tokens"], stored["samples"].item())
        except (SafetensorError, KeyError):
            return cls.empty()

    def write(self, folder: RunFolder) -> None:
        arrays = {"tokens": self.tokens, "samples": np.array([self.samples], "<i8")}
        with replacing(folder.own_text) as draft:
            draft.write_bytes(save(arrays, {"format_version": str(FORMAT_VERSION)}))

    def fingerprint(self, tokens: int) -> dict[str, Any]:
        """Return what a checkpoint records of the text's first `tokens` tokens."""
        return {"tokens": tokens, "sha256": hashlib.sha256(self.tokens[:tokens].data).hexdigest()}

    def begins_with(self, fingerprint: dict[str, Any]) -> bool:
        """Return whether the text begins with the tokens that have this fingerprint."""
        return self.fingerprint(fingerprint["tokens"]) == fingerprint
