"""The largest radius that can be proved for one input, to 1%, in few trials.

A trial tells which share of the margin the bounds have used up. That share is nearly a power of the radius, so the
secant method on logarithms finds where it reaches 1. This only chooses what to try: a radius counts once it is proved.
"""

import math
from dataclasses import dataclass, field, replace

_CLOSE = 1.01  # A failure this near above the proved radius ends the search.
_AIM = 0.003  # How far below the estimate to try. A proof within twice this of a later estimate ends it too.
_ABOVE = 1.03
_MOST_TRIALS = 60
_LARGEST_MOVE = math.log(1e3)


@dataclass
class Bracket:
    trial: float  # The radius to try next.
    exponent: float  # Of the power, until two trials show it.
    least: float
    most: float
    proved: float = 0.0
    failed: float = math.inf
    done: bool = False
    expected: float = math.inf  # If the first trial is proved with so large a share, its radius is the answer.
    share: float = math.inf  # At the proved radius.
    _points: list[tuple[float, float]] = field(default_factory=list)  # Logarithms of radii and shares.
    _widths: list[float] = field(default_factory=list)  # Of the bracket, in logarithms.

    def __post_init__(self) -> None:
        self.trial = min(max(self.trial, self.least), self.most)

    def continued(self, gain: float) -> "Bracket":
        """For a tighter method, which is expected to prove about so many times as much."""
        trial, done = (self.proved or self.failed) * gain, self.proved >= self.most
        return Bracket(trial, self.exponent, self.least, self.most, self.proved, done=done)

    def starting_from(self, guess: "Bracket") -> "Bracket":
        """Just above where a search with guessed bounds was heading: a first trial that fails makes the rest cheap."""
        return self if self.done else replace(self, trial=guess.trial * _ABOVE, exponent=guess.exponent)

    def confirming(self, rough: "Bracket") -> "Bracket":
        """This search, starting where a copy of it with cheaper bounds has ended."""
        if self.done or rough.proved <= self.proved:
            return replace(self, done=self.done or self.proved > 0)
        expected = min(rough.share * (1 - _AIM), (1 - 3 * _AIM) ** min(rough.exponent, 6))
        return replace(self, trial=rough.proved, exponent=rough.exponent, expected=expected)

    def copy(self) -> "Bracket":
        return replace(self, _points=[*self._points], _widths=[*self._widths])

    def record(self, share: float, *, proved: bool) -> None:
        radius = self.trial
        self.proved, self.failed = (radius, self.failed) if proved else (self.proved, radius)
        self.share = share if proved else self.share
        self._points.append((math.log(radius), math.log(min(max(share, 1e-300), 1e300))))
        self._widths.append(math.log(self.failed / self.proved) if self.proved else math.inf)
        estimate, measured, exponent = self._estimate()
        self.exponent = exponent if measured else self.exponent
        self.done = (
            self.failed <= _CLOSE * self.proved
            or (proved and len(self._points) == 1 and share >= self.expected)
            or (measured and self.proved <= estimate <= self.proved * (1 + 2 * _AIM))
            or (radius >= self.most if proved else radius <= self.least)
            or len(self._points) == _MOST_TRIALS
        )
        stalls = len(self._widths) > 3 and self._widths[-1] > self._widths[-4] / 2
        if math.isfinite(self._widths[-1]) and (stalls or not self.proved < estimate < self.failed):
            trial = math.sqrt(self.proved) * math.sqrt(self.failed)
        else:
            trial = min(max(estimate * (1 - _AIM), self.proved * (1 + _AIM)), self.failed * (1 - 2 * _AIM))
        self.trial = min(max(trial, self.least), self.most)

    def _estimate(self) -> tuple[float, bool, float]:
        """Where the share is 1, whether two trials near there say so, and the power's exponent."""
        (x, y), exponent, measured = self._points[-1], self.exponent, False
        if len(self._points) > 1:
            other_x, other_y = min(self._points[:-1], key=lambda point: abs(point[0] - x))
            slope = (y - other_y) / (x - other_x) if x != other_x else 0.0
            # The share levels off where all neurons are unstable, and jumps where one changes its slope.
            measured = slope > 0.1 and abs(other_y) < 1
            exponent = slope if measured else max(slope, 1.0 if y < 0 else self.exponent)
        return math.exp(x - min(max(y / exponent, -_LARGEST_MOVE), _LARGEST_MOVE)), measured, exponent
