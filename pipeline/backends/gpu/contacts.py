"""The contacts of a chunk on a GPU."""

import dataclasses

import numpy as np

from pipeline.algorithms.run_lengths import WORD
from pipeline.backends.gpu.arguments import Buffer
from pipeline.backends.gpu.runtime import Runtime
from pipeline.base.geometry import Vec

_SLOTS = {2: 6, 3: 20}  # of the hash table for each fragment, by the number of axes: about twice its contacts
_SPARE_SLOTS = 256


def find_contacts(
    runtime: Runtime, starts: Buffer, values: Buffer, places: Buffer, core: Vec, fragments: int, ndim: int, axes: int
) -> np.ndarray | None:
    """As `algorithms.contacts.contacts`, in any order. None if there are so many that the host must find them."""
    program, runs = runtime.program("contacts.cu", NDIM=ndim, AXES=axes, WORD=WORD), values.shape[0]
    slots = min(_SLOTS[ndim] * fragments + _SPARE_SLOTS, 2**30)
    table = {"pairs": runtime.zeros(slots, np.uint64), "faces": runtime.zeros((slots, ndim), np.int32), "slots": slots}
    state, rows = runtime.zeros(2, np.int32), runtime.empty((slots, 2 + ndim), np.uint32)
    encoding = {"places": places, "runs": runs, "first_runs": runtime.empty(starts.shape, np.int32)}
    runtime.launch(program, "find_first_runs", runs, **encoding)
    encoding |= {"starts": starts, "values": values, "core": core, "fragments": max(fragments, 1)}
    runtime.launch(program, "count_contacts", runs, **encoding, **table, state=state)
    runtime.launch(program, "list_contacts", slots, **table, state=state, rows=rows)
    is_full, count = runtime.download(state).tolist()
    return None if is_full else runtime.download(dataclasses.replace(rows, shape=(count, 2 + ndim)))
