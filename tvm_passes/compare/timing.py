"""Time several engines fairly in one process."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from .peers import Engine, Inputs

ROUNDS = 9
_TURN_SECONDS = 0.15
_WARM_SECONDS = 0.03
_NAP_SECONDS = 0.02
_MOST_NAPS = 150


@dataclass(frozen=True)
class Timing:
    """Seconds per call: each round's median."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def wait_until_idle() -> None:
    """Sleep until this process uses no CPU. Thread pools spin for a while after each call."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return


def _calls(engine: Engine, inputs: Inputs, seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        engine(inputs)
        times.append(time.perf_counter() - start)
    return times


def race(
    engines: Mapping[str, Engine],
    inputs: Inputs,
    rounds: int = ROUNDS,
    track: Callable[[range], Iterable[int]] = iter,
    seconds: float = _TURN_SECONDS,
) -> dict[str, Timing]:
    """In each round every engine has a turn, in rotating order: quiet, warm-up, timed calls."""
    names = list(engines)
    medians: dict[str, list[float]] = {name: [] for name in names}
    for number in track(range(rounds)):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            wait_until_idle()
            _calls(engines[name], inputs, _WARM_SECONDS)
            medians[name].append(statistics.median(_calls(engines[name], inputs, seconds)))
    return {name: Timing(tuple(times)) for name, times in medians.items()}
