"""Tokens as people read them."""

from itertools import pairwise
from typing import Any

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
"""Byte-level tokenizers write each byte as one printable character."""


def read_passage(tokenizer: Any, ids: list[int]) -> list[str]:
    """The text that each token adds. A character that is split over tokens belongs to the last, and the rest get ""."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=False)
        try:
            return [stream.step(backend, token) or "" for token in ids]
        except Exception:  # it refuses decoders that rewrite earlier text
            pass
    pieces = []
    start = 0
    done = 0
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[start:end])
        whole = not text.endswith("\ufffd") or end - done > 8
        pieces.append(text[len(tokenizer.decode(ids[start:done])) :] if whole else "")
        start, done = (done, end) if whole else (start, done)
    return pieces


def read_as_written(tokenizer: Any, ids: list[int], text: str) -> list[str]:
    """Like `read_passage`, in the spelling of the text whose first tokens these are. An empty text is not used."""
    if not text or not tokenizer.is_fast:
        return read_passage(tokenizer, ids)
    encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    if encoding.ids[: len(ids)] != ids:  # the text brought a start token of its own
        return read_passage(tokenizer, ids)
    spans = [*encoding.offsets, (len(text), len(text))]
    pieces = []
    done = 0
    for (_, end), (next_start, _) in pairwise(spans[: len(ids) + 1]):
        if next_start < end:  # both tokens are of one character
            end = max(next_start, done)
        pieces.append(text[done:end])
        done = end
    return pieces


def read_token(tokenizer: Any, token: int) -> str:
    """One token alone. Part of a character is shown as its bytes."""
    text: str = tokenizer.decode([token])
    name = tokenizer.convert_ids_to_tokens(token) or f"<{token}>"
    if "\ufffd" not in text:
        if name.startswith("\u2581") and not text.startswith(" "):
            return f" {text}"
        return text
    if all(character in _BYTE_OF for character in name) and not name.startswith("<0x"):
        return bytes(_BYTE_OF[character] for character in name).decode("utf-8", "backslashreplace")
    return str(name)


def printable(text: str) -> str:
    """For a terminal, which would obey the control characters in untrusted text."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
