"""Finding documents that are copies of each other, or nearly so, by MinHash of their pairs of words."""

import re
import zlib

import numpy as np
import xxhash
from scipy import sparse
from scipy.sparse.csgraph import connected_components

SIGNATURE_SIZE = 32
_BAND = 4
_LEAST_SHARED = 0.75
_MOST_WORDS = 4096
_FACTORS = np.random.default_rng(0).integers(1 << 63, size=(2, SIGNATURE_SIZE), dtype=np.uint64) * 2 + 1


def signature(text: str) -> np.ndarray:
    """Two agree in about the share of places that their texts have of their pairs of words in common."""
    words = re.findall(r"\w+", text[: 16 * _MOST_WORDS].lower())[:_MOST_WORDS] or [text]
    hashes = np.array([0, *(zlib.crc32(word.encode(errors="replace")) for word in words), 0], np.uint64)[:, None]
    pairs = hashes[:-1] * _FACTORS[0] + hashes[1:] * _FACTORS[1]
    return np.asarray((pairs.min(0) >> np.uint64(16)).astype(np.uint32))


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


def draws_of(signatures: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """By document, a fixed number in [0, 1) that comes from its cluster's content, so that new data moves none."""
    keys = np.array([xxhash.xxh3_64_intdigest(each.tobytes()) for each in signatures], np.uint64)
    least = np.full(clusters.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, clusters, keys)
    # The low bits of the least key are as random as any key's.
    return np.asarray((least[clusters] & np.uint64(0xFFFFFFFF)) / 2.0**32)
