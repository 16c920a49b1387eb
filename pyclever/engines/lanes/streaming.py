"""Running a step only as far as its reader needs, so that a large activation never leaves the cache.

Its result then lives in a ring of a few lines of pixels. Sixteen lanes of one ImageNet activation take up to 256 MB.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pyclever.engines.lanes.steps import Tables
from pyclever.engines.layers.schedule import Buffer, Pass, Step

_CACHED = 2**12  # Elements. A smaller result stays in the second cache as it is.
_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Ring:
    writer: int  # The places in the pass.
    reader: int
    pixels: int  # In the ring: a power of two.
    needs: np.ndarray  # For each block of the reader, how many of the writer's must be done.


def streams_of(work: Pass, tables: dict[Step, Tables], kept: set[Buffer]) -> dict[Buffer, Ring]:
    readers = Counter(buffer for step in work.steps for buffer in step.operands)
    writers = {step.output: place for place, step in enumerate(work.steps)}
    found = {}
    for place, step in enumerate(work.steps):
        reader = tables[step]
        for buffer in step.operands:
            if readers[buffer] > 1 or buffer in kept or buffer not in writers or buffer.size <= _CACHED:
                continue
            writer = tables[work.steps[writers[buffer]]]
            if writer.out_channels != _channels_read(step, reader, buffer) or reader.kind == "sum":
                continue
            lowest, highest = _pixels_read(reader) if buffer is step.input else _pixels_written(reader)
            first_open, reached = _pixels_written(writer)
            needs = np.searchsorted(first_open, highest, "right")
            held = np.where(needs > 0, reached[needs - 1] + 1 - lowest, 0)
            pixels = 1 << int(max(held.max(), (reached + 1 - first_open).max(), 2) - 1).bit_length()
            if 2 * pixels * writer.out_channels <= buffer.size:
                found[buffer] = Ring(writers[buffer], place, pixels, needs)
    return found


def delays_of(work: Pass, streams: dict[Buffer, Ring]) -> dict[Step, int]:
    """For each step that runs on demand, the place of the step whose demand it follows in the end."""
    roots: dict[int, int] = {}
    for stream in sorted(streams.values(), key=lambda stream: -stream.reader):
        roots[stream.writer] = roots.get(stream.reader, stream.reader)
    return {work.steps[place]: root for place, root in roots.items()}


def _channels_read(step: Step, tables: Tables, buffer: Buffer) -> int:
    if buffer is step.input:
        return tables.in_channels
    return tables.out_channels - (tables.in_channels if buffer is step.other and tables.kind == "join" else 0)


def _pixels_read(tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    if tables.is_tiled:
        return _by_block(tables, np.where(tables.sources < 0, _NEVER, tables.sources).min(1), tables.sources.max(1))
    if not tables.starts.size:
        return _pixels_written(tables)
    empty, starts = np.diff(tables.starts) == 0, tables.starts[:-1]
    lowest = np.minimum.reduceat(np.append(tables.sources, _NEVER), starts)
    highest = np.maximum.reduceat(np.append(tables.sources, -1), starts)
    return _by_block(tables, np.where(empty, _NEVER, lowest), np.where(empty, -1, highest))


def _pixels_written(tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    if tables.is_tiled:
        return _by_block(tables, tables.taps[:, 0], tables.taps.max(1))
    return _by_block(tables, np.arange(tables.rows), np.arange(tables.rows))


def _by_block(tables: Tables, lowest: np.ndarray, highest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each row's pixels: the lowest of each block and all later ones, and the highest of it and all earlier."""
    starts = np.arange(0, tables.rows, tables.block)
    lowest, highest = np.minimum.reduceat(lowest, starts), np.maximum.reduceat(highest, starts)
    return np.minimum.accumulate(lowest[::-1])[::-1], np.maximum.accumulate(highest)
