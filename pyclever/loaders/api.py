"""The commands' loaders, as public functions."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pyclever.adapter.structure import structure_of
from pyclever.arguments import flag, height_and_width
from pyclever.loaders import models
from pyclever.loaders.data import api as data
from pyclever.loaders.data.datasets import LoadedData
from pyclever.loaders.data.names import read_class_names
from pyclever.loaders.loaded import LoadedModel, no_model
from pyclever.loaders.models.zero_shot import Names

FilePath = str | os.PathLike[str]


def load_model(
    spec: FilePath, weights: FilePath | None = None, *, class_names: FilePath | Sequence[str] | None = None
) -> nn.Module:
    """Load a model as --model does. docs/loading.md describes each form.

    Args:
        spec: "net.onnx", "net.pt2", "file.py:function", "package.module:function", "timm:NAME", "torchvision:NAME",
            "hf:NAME" or "open_clip:NAME".
        weights: A file of safetensors, or a state dict that torch.save wrote.
        class_names: The classes in the order of the logits, or a file with one a line. A zero-shot model needs them.

    Returns:
        The model in eval mode, with a library's normalisation inside. It remembers how its images are resized and how
        its classes are named, for load_data() and run().

    Raises:
        ValueError: If the model cannot be loaded, or an ONNX file's conversion disagrees with ONNX Runtime.
        FileNotFoundError, ImportError: For a missing file, or a missing extra.
    """

    def names() -> Names:
        if class_names is None:
            raise ValueError(f"{spec} is a zero-shot model: pass class_names")
        return _names(class_names)

    loaded = models.load_model(os.fspath(spec), _path(weights), names)
    if class_names is not None:
        loaded = replace(loaded, class_names=tuple(names()[0]))
    return loaded.as_module()


def load_data(
    source: Any,
    model: Callable[[Tensor], Any] | None = None,
    *,
    labels: FilePath | None = None,
    class_names: FilePath | Sequence[str] | None = None,
    as_stored: bool = False,
    root: FilePath | None = None,
    size: int | Sequence[int] | None = None,
) -> LoadedData:
    """Open data as --data does. docs/loading.md describes each form.

    Args:
        source: An .npz, .npy or .csv file, a folder of images or videos, "torchvision:NAME:ROOT", "file.py:function",
            a Dataset, or a pair of arrays (x, y).
        model: The model that will take the data. If load_model() gave it, images are resized and cropped as it wants
            them, and class names become its indices. Without it, images keep their size.
        labels: An .npy file of labels, for arrays in another file.
        class_names: The classes in the order of the logits, or a file with one a line.
        as_stored: Neither rescale nor transpose arrays.
        root: The folder of a table's files, if they are not beside it.
        size: The height and width to which videos are resized.

    Returns:
        A Dataset of (input, label), which reads an input when it is asked for. A missing label is -1. Its `ids` name
        the inputs, `classes` names the labels if the data do, and `description` says how they are read.

    Raises:
        ValueError, TypeError, FileNotFoundError: If the data cannot be read, or are ambiguous.

    Example:
        >>> import numpy as np
        >>> x, label = load_data((np.full((5, 8, 8, 3), 255, np.uint8), np.arange(5)))[2]
        >>> x.shape, x.max().item(), label
        (torch.Size([3, 8, 8]), 1.0, 2)
    """
    if model is not None and not callable(model):
        raise TypeError(
            f"model must be a model (an nn.Module or a function), such as load_model() returns, got {model!r:.80}"
        )
    loaded = LoadedModel(no_model) if model is None else LoadedModel.of(structure_of(model).classifier)
    loaded = replace(loaded, size=None if size is None else height_and_width("size", size))
    if class_names is not None:
        loaded = replace(loaded, class_names=tuple(_names(class_names)[0]))
    stored = flag("as_stored", as_stored)
    inputs = data.load_data(source, loaded, labels=_path(labels), as_stored=stored, root=_path(root))
    return LoadedData(inputs, loaded)


def _path(path: FilePath | None) -> Path | None:
    return None if path is None else Path(path)


def _names(given: FilePath | Sequence[str]) -> Names:
    if isinstance(given, str | os.PathLike):
        return read_class_names(Path(given))
    if len(given) == 0 or not all(isinstance(name, str) for name in given):
        raise TypeError(f"class_names must be a file or a list of names, got {given!r:.80}")
    return list(given), None
