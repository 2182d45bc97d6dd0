import numpy as np
import pytest

from pipeline.base.errors import DamagedError
from pipeline.store.local import LocalStore
from pipeline.store.pieces import Piece, Sections, write_piece

KEYS, ROWS = np.array([2, 2, 5, 9, 9, 9]), np.arange(12).reshape(6, 2)


@pytest.fixture
def path(tmp_path):
    arrays = {"plain": ROWS.T, "packed": ROWS, "none": ROWS[:0], "rows": Sections.grouped(KEYS, KEYS, ROWS)}
    write_piece(LocalStore(tmp_path), "a/0", "ours", arrays, ["packed"], {"count": 6})
    return tmp_path / "a" / "0"


def test_it_gives_back_what_was_written(path):
    piece = Piece(LocalStore(path.parent), path.name, "ours")
    assert np.array_equal(piece["plain"], ROWS.T) and np.array_equal(piece["packed"], ROWS)
    assert (piece["none"].shape, piece.facts) == ((0, 2), {"count": 6})
    for start in range(11):
        for stop in range(start, 11):
            assert np.array_equal(piece.rows("rows", start, stop)[1], ROWS[(start <= KEYS) & (stop > KEYS)])


def test_every_changed_byte_and_every_other_length_is_noticed(path):
    data = path.read_bytes()
    flipped = (data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data)))
    for damaged in (*flipped, *(data[:at] for at in range(len(data))), data + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(DamagedError):
            Piece(LocalStore(path.parent), path.name, "ours").verify()


def test_that_of_another_task_is_refused(path):
    with pytest.raises(DamagedError, match="another run or task"):
        Piece(LocalStore(path.parent), path.name, "theirs")


def test_a_writer_does_not_bring_back_the_folder_of_its_run(tmp_path):
    with pytest.raises(FileNotFoundError):
        write_piece(LocalStore(tmp_path / "gone"), "a/0", "ours", {})
    assert not list(tmp_path.iterdir())


def test_rows_of_int64_take_only_the_bytes_that_each_column_needs(tmp_path):
    limits = [(-(2 ** (8 * width - 1)), 2 ** (8 * width - 1) - 1) for width in range(1, 9)]
    ends = [*limits, *((low - 1, 0) for low, _ in limits[:-1]), *((0, high + 1) for _, high in limits[:-1]), (0, 0)]
    rng, keys = np.random.default_rng(0), np.arange(9000) // 1000
    rows = np.column_stack([[*each, *rng.integers(*each, len(keys) - 2, endpoint=True)] for each in ends])
    write_piece(LocalStore(tmp_path), "0", "ours", {"rows": Sections.grouped(keys, keys, rows.reshape(-1, 1, 23))})
    assert (tmp_path / "0").stat().st_size // len(keys) == 1 + 36 + 35 + 35 + 1
    piece = Piece(LocalStore(tmp_path), "0", "ours")
    for start, stop in ((0, 9), (3, 4), (8, 20), (4, 4)):
        found, wanted = piece.rows("rows", start, stop), (start <= keys) & (keys < stop)
        assert np.array_equal(found[0], keys[wanted]) and np.array_equal(found[1][:, 0], rows[wanted])
