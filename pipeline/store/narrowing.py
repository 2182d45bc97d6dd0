"""Store rows of int64 in as few bytes as each column needs. Rows of sums shrink to a third, and scratch to a half."""

import numpy as np

from pipeline.base.jit import jit


def narrow(rows: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Give the bytes that each column of (row, column) needs, and the rows as (row, byte)."""
    widths = [bits.bit_length() // 8 + 1 for bits in _magnitudes(rows).tolist()]
    stored = np.empty(len(rows) * sum(widths) + 7, np.uint8)
    _narrow(rows, np.array(widths, np.uint64), _words(stored))
    return widths, stored[:-7].reshape(len(rows), -1)


def widen(stored: np.ndarray, widths: list[int]) -> np.ndarray:
    """Give (row, column) from the bytes of some narrowed rows. Any 7 bytes must follow those in `stored`."""
    rows = np.empty(((len(stored) - 7) // sum(widths), len(widths)), np.int64)
    _widen(_words(stored), np.array(widths, np.uint64), rows)
    return rows


def _words(stored: np.ndarray) -> np.ndarray:
    """View the little-endian word that starts at each byte, so that a value of any width moves in one step."""
    return np.ndarray(len(stored) - 7, "<i8", stored, strides=(1,))


@jit
def _magnitudes(rows: np.ndarray) -> np.ndarray:
    """For each column, a number with as many bits as its values need besides a sign."""
    found = np.zeros(rows.shape[1], np.int64)
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            found[column] |= rows[row, column] ^ rows[row, column] >> 63
    return found


@jit
def _narrow(rows: np.ndarray, widths: np.ndarray, words: np.ndarray) -> None:
    at = np.uint64(0)
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            words[at] = rows[row, column]
            at += widths[column]


@jit
def _widen(words: np.ndarray, widths: np.ndarray, rows: np.ndarray) -> None:
    at, unused = np.uint64(0), 64 - 8 * widths.astype(np.int64)
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            rows[row, column] = words[at] << unused[column] >> unused[column]
            at += widths[column]
