"""Whether the inputs still are those that a run's rows were measured on."""

from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from pathlib import Path

import torch

from pyclever.errors import warn
from pyclever.loaders.data.inputs import Inputs
from pyclever.runs.files import Row
from pyclever.runs.prefetch import Read, read, stream

_DRAWS = 24  # A random flip is noticed all but once in eight million times.


def first_changed(
    inputs: Inputs, rows: Mapping[str, Row], indices: Collection[int], shape: torch.Size, ahead: int
) -> Read | None:
    with closing(stream(inputs, sorted(indices), shape, ahead)) as reads:
        return next((one for one in reads if one.fingerprint != rows[inputs.ids[one.index]]["fingerprint"]), None)


def require_same_data(
    folder: Path, inputs: Inputs, rows: Mapping[str, Row], first: Read, ahead: int, *, sharded: bool
) -> None:
    """At a run's end. `first` was read right after the labels, and so shows a rewrite between those and the rows."""
    assert first.x is not None
    shape = first.x.shape
    doubtful = [  # Other shards may have run at other times, with other labels.
        i
        for i, name in enumerate(inputs.ids)
        if name in rows and (sharded or not _has_same_file(inputs, i, rows[name], shape))
    ]
    changed = first_changed(inputs, rows, doubtful, shape, ahead)
    if changed is None and (again := read(inputs, first.index)).fingerprint != first.fingerprint:
        changed = again
    if changed and not sharded and _is_random(inputs, changed):
        warn(
            f"The input {inputs.ids[changed.index]} differs each time that it is read, so the results describe one "
            "random draw and the run cannot be resumed. Switch the Dataset's augmentation off."
        )
    elif changed:
        raise ValueError(
            f"the data changed during the run in {folder}: {change_of(inputs, changed)}. No summary was written. "
            "Choose another --out, or pass --overwrite to start again."
        )


def _has_same_file(inputs: Inputs, index: int, row: Row, shape: torch.Size) -> bool:
    """Without decoding it. It takes the row's label for granted, so it serves only for rows of these very Inputs."""
    if inputs.source is not None:
        with suppress(OSError):
            x = torch.empty(row.get("shape", shape), device="meta")
            return inputs.fingerprint(index, (x, row["label"])) == row["fingerprint"]
    return False


def _is_random(inputs: Inputs, one: Read) -> bool:
    """Whether the input comes out differently from one reading to the next."""
    others = (read(inputs, one.index).fingerprint for _ in range(_DRAWS))
    return inputs.source is None and one.error is None and any(other != one.fingerprint for other in others)


def change_of(inputs: Inputs, one: Read) -> str:
    change = f"cannot be read ({one.error})" if one.error else "has other data or another label"
    return f"the input {inputs.ids[one.index]} {change}"
