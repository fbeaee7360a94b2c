"""Finding documents that are copies of each other, or nearly so, by MinHash of their pairs of words."""

import re
import zlib
from collections.abc import Iterable

import numpy as np
import xxhash
from scipy import sparse
from scipy.sparse.csgraph import connected_components

SIGNATURE_SIZE = 32
_BAND = 4
_LEAST_SHARED = 0.75
_COMMON_SHARE = 0.03
_FEWEST_COMMON = 8
_FEWEST_OWN_PAIRS = 8
_MOST_WORDS = 4096
_FACTORS = np.random.default_rng(0).integers(1 << 63, size=(2, SIGNATURE_SIZE), dtype=np.uint64) * 2 + 1


def _pairs(text: str) -> np.ndarray:
    """The hashes of its pairs of words, each once."""
    words = re.findall(r"\w+", text[: 16 * _MOST_WORDS].lower())[:_MOST_WORDS] or [text]
    hashes = np.array([0, *(zlib.crc32(word.encode(errors="replace")) for word in words), 0], np.uint64)
    return np.unique(hashes[:-1] << np.uint64(32) | hashes[1:])


class Signer:
    """A footer that many texts share does not make them copies. A form with a few words filled in does."""

    def __init__(self, sample: Iterable[str]) -> None:
        each = list(map(_pairs, sample))
        pairs, counts = np.unique(np.concatenate(each), return_counts=True)
        self._common = np.append(pairs[counts >= max(_COMMON_SHARE * len(each), _FEWEST_COMMON)], ~np.uint64(0))

    def sign(self, text: str) -> tuple[np.ndarray, int]:
        """Its signature, and a key that follows from its words alone.

        Two signatures agree in about the share of places that their texts have of their pairs of words in common.
        """
        pairs = _pairs(text)
        own = pairs[self._common[self._common.searchsorted(pairs)] != pairs]
        telling = own if len(own) >= _FEWEST_OWN_PAIRS else pairs
        mixed = (telling >> np.uint64(32))[:, None] * _FACTORS[0] + telling[:, None] * _FACTORS[1]
        return (mixed.min(0) >> np.uint64(16)).astype(np.uint32), xxhash.xxh3_64_intdigest(pairs.tobytes())


def clusters_of(signatures: np.ndarray) -> np.ndarray:
    """A number for each document, which its copies share."""
    documents = np.arange(len(signatures))
    links = sparse.csr_array((len(documents), len(documents)), dtype=bool)
    for start in range(0, SIGNATURE_SIZE, _BAND):
        keys = (signatures[:, start : start + _BAND] * _FACTORS[0, :_BAND]).sum(1)
        _, firsts, key_of = np.unique(keys, return_index=True, return_inverse=True)
        leaders = firsts[key_of]
        are_close = (signatures == signatures[leaders]).mean(1) >= _LEAST_SHARED
        links += sparse.csr_array((are_close, (documents, leaders)), links.shape)
    links.eliminate_zeros()
    return np.asarray(connected_components(links, directed=False)[1])


def draws_of(keys: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """By document, a fixed number in [0, 1) that comes from its cluster's content, so that new data moves none."""
    least = np.full(clusters.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, clusters, keys)
    # The low bits of the least key are as random as any key's.
    return np.asarray((least[clusters] & np.uint64(0xFFFFFFFF)) / 2.0**32)
