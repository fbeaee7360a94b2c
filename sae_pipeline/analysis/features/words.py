"""The words that tokens are part of, and the text around one."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

_LONGEST_WORD = 32
_FUNCTION_WORDS_AS_TEXT = """
a about above across after again against all almost along already also although always am among an and another any are
around as at away back be because been before behind being below between both but by came can cannot come could did
didn do does doesn doing don done down during each either else enough even ever every few for from get gets go goes
going got had has have having he her here hers herself him himself his how however i if in indeed into is isn it its
itself just least less let like ll made make many may me might more most much must my myself neither never no nor not
now of off often on once one only onto or other others our ours out over own per perhaps quite quot rather re really
said same say says shall she should since so some still such than that the thee their them themselves then there these
they thing this those thou though through thus to too toward towards under until up upon us ve very via was wasn we
well went were what when where whether which while who whom whose why will with within without would yet you your
yours
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS_AS_TEXT.split())
"""English words that say nothing of what a text is about."""


def _is_mark(character: str) -> bool:
    """Such as a vowel sign of Hindi or Thai, which Python counts as no letter."""
    return unicodedata.category(character).startswith("M")


def _is_in_word(character: str) -> bool:
    return character.isalnum() or _is_mark(character)


@lru_cache(1 << 16)
def is_content_word(word: str) -> bool:
    """`word` is in lower case."""
    is_long_enough = len(word) > 2 or not word.isascii()
    return all(each.isalpha() or _is_mark(each) for each in word) and is_long_enough and word not in FUNCTION_WORDS


def content_words(text: str) -> list[str]:
    """In lower case, each once."""
    runs = ("".join(run) for _, run in groupby(text.lower(), _is_in_word))
    return list(filter(is_content_word, dict.fromkeys(runs)))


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
        if token and at > start and last and not (_is_in_word(last[-1]) and _is_in_word(token[0])):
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
