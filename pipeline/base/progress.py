"""Progress on stderr: bars on a terminal, and plain lines in a log file.

It is shown if the `pipeline` logger takes INFO, as on the command line.
"""

import logging
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Self

from tqdm import tqdm

from pipeline.base import compiling
from pipeline.base.branches import current_branch
from pipeline.base.redaction import logger_for

log = logger_for(__name__)

_LINE_EVERY = 10  # seconds
_WHOLE_RUN = "the whole run"
_COMPILING_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [compiling]"
# The steps that users see as part of another. Any other has the first word of its name for a title.
_PART_OF = {
    "hierarchy": "objects",
    **dict.fromkeys(("points", "centres", "cluster"), "clusters"),
    **dict.fromkeys(("sample", "fitting"), "model"),
    "class": "classes",
    "coordinates": "report",
}


class Progress:
    """The progress of one stage. While kernels compile it gives no time left, and afterwards it measures anew."""

    def __init__(self, stage: str, total: int, unit: str) -> None:
        self._stage = stage
        self._total = total
        self._unit = unit
        self._done = self._done_before = 0  # the second is the count when the rate began to be measured
        self._started = self._measured_from = self._last_line = time.monotonic()
        self._is_compiling = self._said_compiling = False
        self._watching = compiling.ANYWHERE.watched(self._note_compiling)
        self._bar = None
        branch = current_branch()  # inputs that run at once get lines, which carry their names
        if total and log.isEnabledFor(logging.INFO) and sys.stderr.isatty() and not branch.name:
            self._bar = tqdm(desc=f"{stage:15}", total=total, unit=unit, unit_scale=unit == "px", smoothing=0)

    def __enter__(self) -> Self:
        self._watching.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._watching.__exit__(None, None, None)
        if self._bar is not None:
            self._bar.initial = 0
            self._bar.start_t -= self._measured_from - self._started  # its last state is that of the whole stage
            self._bar.close()

    def advance(self, amount: int) -> None:
        """Count so many more units as done."""
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif self._done == self._total:
            self._write_line(self._forecast(self._done, self._started))
        elif time.monotonic() - self._last_line >= _LINE_EVERY:
            measured = self._done - self._done_before
            self._write_line("compiling" if self._is_compiling else self._forecast(measured, self._measured_from))

    def _note_compiling(self, is_compiling: bool) -> None:
        self._is_compiling = is_compiling
        self._measured_from = time.monotonic()
        self._done_before = self._done
        if self._bar is not None:
            self._bar.bar_format = _COMPILING_BAR if is_compiling else None
            self._bar.initial = self._done
            self._bar.start_t = time.time()
            self._bar.refresh()
        elif is_compiling and not self._said_compiling and self._done < self._total:
            self._said_compiling = True
            self._write_line("compiling")

    def _forecast(self, measured: int, since: float) -> str:
        """Give the rate and the time left, from the units that were done since some time."""
        rate = max(measured, 1) / max(time.monotonic() - since, 1e-9)
        speed = f"{rate / 1e6:.1f} Mpx/s" if self._unit == "px" else f"{rate:.1f} tasks/s"
        return f"{speed}, {tqdm.format_interval((self._total - self._done) / rate)} left"

    def _write_line(self, state: str) -> None:
        self._last_line = time.monotonic()
        log.info("%s: %d%%, %s", self._stage, 100 * self._done // self._total, state)


class Outline:
    """The whole run in the log: which steps are done, and which are still to come.

    Steps with one title count as one. `bars` is what `Executor.showing` needs to show the same.
    """

    def __init__(self, steps: Sequence[str]) -> None:
        self._left = set(steps)
        self._counts = Counter(map(_title_of, steps))
        self._numbered = {title: f"{number}. {title}" for number, title in enumerate(self._counts, 1)}
        self.bars = [*self._numbered.values(), *[_WHOLE_RUN] * len(steps)]
        self._lock = threading.Lock()
        self._watching = compiling_announced()

    def __enter__(self) -> Self:
        _log_above_bars("steps: %s", ", ".join(self._numbered.values()))
        self._watching.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._watching.__exit__(None, None, None)

    def finish(self, step: str, show: Callable[[str], object]) -> None:
        """Count a step as done, and call `show` with each bar that it advances."""
        title = _title_of(step)
        with self._lock:
            if step not in self._left:  # a repair runs it again
                return
            self._left.remove(step)
            self._counts[title] -= 1
            if not self._counts[title]:
                done = ", ".join(each for each, count in self._counts.items() if not count)
                to_come = ", ".join(each for each, count in self._counts.items() if count)
                _log_above_bars("done: %s%s", done, to_come and f"; to come: {to_come}")
                show(self._numbered[title])
            show(_WHOLE_RUN)


def compiling_announced() -> AbstractContextManager[None]:
    """Log once, if kernels are compiled during a block, why it stalls."""
    has_said = False

    def note(is_compiling: bool) -> None:
        nonlocal has_said
        if is_compiling and not has_said:
            has_said = True
            _log_above_bars("compiling kernels for this machine; later runs find them in a cache")

    return compiling.ANYWHERE.watched(note)


def _title_of(step: str) -> str:
    word = re.split("[. ]", step)[0]
    return _PART_OF.get(word, word)


def _log_above_bars(message: str, *values: object) -> None:
    if log.isEnabledFor(logging.INFO):
        with tqdm.external_write_mode(sys.stderr):
            log.info(message, *values)
