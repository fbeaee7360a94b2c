"""Tokens as people read them, and the tokens that a direction promotes."""

from typing import Any

import torch
from torch import Tensor, nn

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
    pieces, start, done = [], 0, 0
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[start:end])
        whole = not text.endswith("\ufffd") or end - done > 8
        pieces.append(text[len(tokenizer.decode(ids[start:done])) :] if whole else "")
        start, done = (done, end) if whole else (start, done)
    return pieces


def read_token(tokenizer: Any, token: int) -> str:
    """One token alone. Part of a character is shown as its bytes."""
    text: str = tokenizer.decode([token])
    name = tokenizer.convert_ids_to_tokens(token) or f"<{token}>"
    if "\ufffd" not in text:
        return f" {text}" if name.startswith("\u2581") and not text.startswith(" ") else text
    if all(character in _BYTE_OF for character in name) and not name.startswith("<0x"):
        return bytes(_BYTE_OF[character] for character in name).decode("utf-8", "backslashreplace")
    return str(name)


@torch.no_grad()
def unembedding(model: Any, width: int, vocabulary: int) -> Tensor | None:
    """[vocabulary, width] with the final norm's gain and centring folded in, or None if the site has another width.

    Also None if `device_map` has moved those weights to the disk.
    """
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None or head.weight.shape[1] != width or head.weight.is_meta:
        return None
    matrix: Tensor = head.weight[:vocabulary].float()
    owners = (model.base_model, getattr(model.base_model, "decoder", None))
    names = ("ln_f", "norm", "final_layer_norm", "final_layernorm")
    norm = next(
        (found for owner in owners for name in names if (found := getattr(owner, name, None)) is not None), None
    )
    if norm is not None and getattr(norm, "weight", None) is not None:
        if norm.weight.is_meta:
            return None
        matrix = matrix * (norm.weight.float() + type(norm).__name__.startswith("Gemma"))  # Gemma stores gain - 1
    if isinstance(norm, nn.LayerNorm):
        matrix = matrix - matrix.mean(1, keepdim=True)
    return matrix - matrix.mean(0)
