"""Inputs from a pandas DataFrame, whose columns are all features."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyclever.adapter.inputs import feature_names
from pyclever.loaders.data.arrays import array_inputs
from pyclever.loaders.data.inputs import Inputs


def frame_inputs(frame: Any, y: Any, *, multi_label: bool) -> Inputs:
    """Its index names the inputs, unless a name occurs twice."""
    names = feature_names(frame) or ()
    if other := [name for name, kind in zip(names, frame.dtypes, strict=True) if kind.kind not in "fiub"]:
        raise TypeError(
            f"the column {other[0]!r} does not hold numbers. Encode the column as numbers, in the way that the model "
            "expects."
        )
    if hasattr(y, "iloc") and not y.index.equals(frame.index):
        raise ValueError(
            "the labels have another index than the inputs, so their rows may not match. Reindex the labels, or pass "
            "y.to_numpy() to match the rows by position."
        )
    x = frame.to_numpy(np.float64, na_value=np.nan, copy=True)
    inputs, ids = array_inputs(x, y, "the data", as_stored=True, multi_label=multi_label), list(map(str, frame.index))
    return replace(inputs, ids=ids if len(set(ids)) == len(ids) else inputs.ids, features=names)
