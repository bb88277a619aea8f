"""Hashes and finds text an array at a time; with many ids, a Python dict is too slow."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data.reading.cells import flags

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_WRAP = 2**64
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def fingerprints(text: pa.Array) -> np.ndarray:
    """64 bits for each `large_string`. Saved models depend on these, so they must never change.

    With the UTF-8 bytes as little-endian words w[1], w[2], ..., at least one and padded with zeros,
    it is mix(number of bytes + sum of mix(w[i] + i * golden ratio)), modulo 2**64.
    """
    if not len(text):
        return np.zeros(0, np.uint64)
    _, offset_buffer, byte_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(text) + 1, 8 * text.offset)
    data = np.append(
        np.frombuffer(byte_buffer or b"", np.uint8, offsets[-1]), np.zeros(8, np.uint8)
    )
    word_at: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))

    lengths = np.diff(offsets)
    counts = np.maximum((lengths + 7) >> 3, 1)
    firsts = np.cumsum(counts) - counts
    places = np.arange(counts.sum()) - np.repeat(firsts, counts)
    words = word_at[np.repeat(offsets[:-1], counts) + 8 * places]
    words[firsts + counts - 1] &= _LOW_BYTES[lengths - 8 * (counts - 1)]
    words += (places + 1).view(np.uint64) * _GOLDEN_RATIO
    return mix(np.add.reduceat(mix(words), firsts) + lengths.view(np.uint64))


def fingerprint(text: str) -> int:
    """As `fingerprints`, for one value."""

    def mixed(x: int) -> int:
        x = (x % _WRAP ^ x % _WRAP >> 30) * 0xBF58476D1CE4E5B9 % _WRAP
        x = (x ^ x >> 27) * 0x94D049BB133111EB % _WRAP
        return x ^ x >> 31

    data = text.encode()
    words = (int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data) or 1, 8))
    return mixed(len(data) + sum(mixed(w + i * int(_GOLDEN_RATIO)) for i, w in enumerate(words, 1)))


def mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele, Lea and Flood, 2014), in place."""
    x ^= x >> 30
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> 27
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> 31
    return x


class Lookup:
    """Like Arrow's `index_in`, which would hash all the known values again for every chunk."""

    def __init__(self, known: Sequence[str]) -> None:
        text = pa.array(known, pa.large_string())
        keys = fingerprints(text)
        self._positions = np.argsort(keys).astype(np.int32)
        self._keys, self._text = keys[self._positions], text.take(self._positions)

    def find(self, text: pa.Array) -> np.ndarray:
        """Positions among the known values; -1 for others."""
        found = np.full(len(text), -1, np.int32)
        keys = fingerprints(text)
        rows = np.argsort(keys)  # so that the search and the comparison walk through memory
        places = np.searchsorted(self._keys, keys[rows])
        while len(rows):  # more than twice only if two known values share a fingerprint
            possible = self._keys.take(places, mode="clip") == keys[rows]
            possible &= places < len(self._keys)
            rows, places = rows[possible], places[possible]
            same = flags(pc.equal(self._text.take(places), text.take(rows)))
            found[rows[same]] = self._positions[places[same]]
            rows, places = rows[~same], places[~same] + 1
        return found
