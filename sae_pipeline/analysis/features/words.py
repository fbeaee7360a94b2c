"""The words that tokens are part of, and the text around one."""

from collections.abc import Sequence

_LONGEST_WORD = 32


def whole_tokens(tokens: Sequence[str]) -> list[str]:
    """A token that only begins a character reads as the one that ends it."""
    pieces = list(tokens)
    for at in range(len(pieces) - 2, -1, -1):
        pieces[at] = pieces[at] or pieces[at + 1]
    return pieces


def words_of(tokens: Sequence[str]) -> list[str]:
    """For each token, the run of letters and digits that it belongs to, without spaces around it."""
    words = list[str]()
    start = 0
    last = ""
    for at, token in enumerate([*tokens, " "]):
        if token and at > start and last and not (last[-1].isalnum() and token[0].isalnum()):
            first = at
            while not tokens[first - 1]:  # these begin this token's character
                first -= 1
            own = tokens[start : at if at == len(tokens) else first]
            word = "".join(own)
            words += [word.strip() or word] * len(own) if len(word) <= _LONGEST_WORD else whole_tokens(own)
            start += len(own)
        last = token or last
    return words + [""] * (len(tokens) - len(words))


def excerpt(tokens: Sequence[str], position: int, before: int = 18, after: int = 8) -> tuple[str, str, str]:
    """The text before a token, the token, and what follows. A pooled row has position -1, and the window's start."""
    if position < 0:
        return "".join(tokens[: 2 * (before + after)]), "", ""
    end = next((at for at in range(position, len(tokens)) if tokens[at]), position) + 1
    return "".join(tokens[max(position - before, 0) : position]), tokens[end - 1], "".join(tokens[end : end + after])
