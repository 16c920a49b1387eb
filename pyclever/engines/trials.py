"""Timed trials of engines and chunks, within a share of the run's expected time."""

import time
from dataclasses import dataclass, replace

from pyclever.engines.base import ClassPairs
from pyclever.engines.loop import Loop
from pyclever.engines.select import EngineSelector, Variant
from pyclever.threat.balls import Balls

_GAIN = 0.9  # A trial must take less than this share of the best time so far: timings are noisy.


@dataclass(frozen=True)
class Choice:
    variant: Variant
    chunk: int

    def loop(self, selector: EngineSelector) -> Loop:
        engine = selector.engine(self.variant)
        assert engine is not None
        return replace(selector.plain, engine=engine, chunk=self.chunk)


class Trials:
    """Begins by timing the choice that would be taken without any trial."""

    def __init__(
        self, selector: EngineSelector, balls: Balls, pairs: ClassPairs, first: Choice, *, points: int, budget: float
    ) -> None:
        self._selector, self._sample, self._allowance = selector, (balls[:1], pairs[:1]), budget * points
        self.winners, self.seconds = [first], seconds_a_point(first.loop(selector), *self._sample)
        # The first pass is left out: it allocates and chooses algorithms, which the run would have had to do.
        self._deadline = time.perf_counter() + (self._allowance - first.chunk) * self.seconds
        self.skipped: list[Variant] = []  # For lack of time.

    @property
    def best(self) -> Choice:
        return self.winners[-1]

    def affords(self, points: int, seconds: float = 0.0) -> bool:
        """Whether there is time left for so many points at the best speed so far, and so many seconds besides."""
        return time.perf_counter() + self.seconds * points + seconds <= self._deadline

    def faster(self, choice: Choice) -> tuple[Choice, float] | None:
        """As ``timed``, if the time allows. A trial runs two chunks, and may be three times as slow as the best."""
        if self.affords(6 * choice.chunk):
            return self.timed(choice) if choice.chunk else None
        self.skipped += [choice.variant] * (choice.variant != self.best.variant)
        return None

    def timed(self, choice: Choice) -> tuple[Choice, float] | None:
        """If the choice works and wins: itself, with a smaller chunk if memory ran out, and its time for a point."""
        if not self._selector.engine(choice.variant):
            return None
        loop = choice.loop(self._selector)
        try:
            seconds = seconds_a_point(loop, *self._sample)
        except Exception as error:  # The first choice has just run, and can finish the call.
            if choice.variant != self.best.variant:
                self._selector.refuse(choice.variant, error)
            return None
        return (replace(choice, chunk=loop.chunk), seconds) if seconds < _GAIN * self.seconds else None

    def accept(self, choice: Choice, seconds: float) -> None:
        """The run is now shorter, and so is the time that further trials may take."""
        self.winners.append(choice)
        self.seconds, self._deadline = seconds, min(self._deadline, time.perf_counter() + self._allowance * seconds)

    def attempt(self, choice: Choice) -> bool:
        """Whether the choice won as it is."""
        if won := self.faster(choice):
            self.accept(*won)
        return self.best == choice and won is not None


def seconds_a_point(loop: Loop, balls: Balls, pairs: ClassPairs) -> float:
    count = loop.chunk
    for _ in range(2):  # The first pass allocates and lets libraries choose their algorithms.
        began = time.perf_counter()
        loop.maxima(balls, pairs, range(count), count).cpu()
    return (time.perf_counter() - began) / count
