from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from pyclever.errors import UnsupportedError, first_line
from pyclever.loaders.loaded import LoadedModel
from pyclever.loaders.models.onnx.checking import require_agreement
from pyclever.loaders.models.onnx.network import OnnxNetwork
from pyclever.loaders.models.onnx.program import OnnxProgram
from pyclever.loaders.models.onnx.reading import read_program
from pyclever.loaders.models.onnx.rows import Shape
from pyclever.loaders.models.onnx.simplifying import require_known_operators, simplified


def load_onnx(path: Path) -> LoadedModel:
    if not path.is_file():
        raise FileNotFoundError(f"the file {path} does not exist")
    with _loading(path):
        program, source = read_program(path)
        require_known_operators(program)
        if None in program.sizes:
            network = OnnxNetwork(simplified(program), _SizeCheck(path.resolve()))
        else:
            network = _checked(program, source, program.sizes)
    sizes = program.sizes
    channels = [size for size in (sizes[0], sizes[-1]) if size in (1, 3)] if len(sizes) == 3 else []
    return LoadedModel(network.eval(), channels=channels[0] if channels else None)


class _SizeCheck:
    """A file that leaves a size open is checked when the first input of each shape shows what to check it on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._passed: set[Shape] = set()

    def __call__(self, shape: Shape) -> None:
        if shape not in self._passed:
            with _loading(self._path):
                program, source = read_program(self._path)
                _checked(program, source, shape)
            self._passed.add(shape)


def _checked(program: OnnxProgram, source: Path | bytes, sizes: tuple[int | None, ...]) -> OnnxNetwork:
    try:
        network = OnnxNetwork(simplified(program))
        require_agreement(network, replace(program, sizes=sizes), source)
    except UnsupportedError as error:
        if (program.batch or 1) == 1:
            raise
        advice = (
            f"The network's batch size is fixed to {program.batch}: export it with a batch size of 1, or with a "
            "dynamic batch axis that takes any size"
        )
        raise UnsupportedError(f"{error}. {advice}") from error
    return network


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        with torch.device("cpu"):
            yield
    except Exception as error:  # A damaged file can fail anywhere in onnx.
        cause = error if isinstance(error, UnsupportedError) else first_line(error)
        raise ValueError(f"cannot load {path}: {cause}") from error
