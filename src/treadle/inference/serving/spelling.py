"""The bytes that each token stands for. A token may hold only a part of a character."""

import re
from typing import Any

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Spelling:
    """A table of a tokenizer's tokens as they are written within a text, which is filled in as it is used."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = backend = tokenizer.backend_tokenizer
        self._is_byte_level, self._has_byte_tokens = (
            name in str(backend.decoder) for name in ("ByteLevel", "ByteFallback")
        )
        self._known = {index: token.content.encode() for index, token in tokenizer.added_tokens_decoder.items()}
        self._lead_in = tokenizer.encode("a", add_special_tokens=False)  # At a text's start, a space may be dropped.

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def name_of(self, token: int) -> str:
        """Return a token's text or, if that is no whole characters, its bytes as OpenAI writes them."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def _spell(self, token: int) -> bytes:
        written = self._backend.id_to_token(token) or ""  # A model may have more rows than its tokenizer has tokens.
        if self._is_byte_level and set(written) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[each] for each in written)
        if self._has_byte_tokens and re.fullmatch("<0x[0-9A-Fa-f]{2}>", written):
            return bytes.fromhex(written[3:5])
        before, after = (self._backend.decode(ids, False) for ids in (self._lead_in, [*self._lead_in, token]))
        return after.removeprefix(before).encode()
