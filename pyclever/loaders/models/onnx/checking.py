"""Comparing a converted network with ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from pyclever.adapter.arithmetic import exact_arithmetic
from pyclever.errors import UnsupportedError, first_line
from pyclever.loaders.models.onnx.network import OnnxNetwork
from pyclever.loaders.models.onnx.program import OnnxProgram

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2  # Of an output's largest magnitude at that input.


def require_agreement(network: OnnxNetwork, program: OnnxProgram, source: Path | bytes) -> None:
    """The network gets one batch, and ONNX Runtime batches of the file's size. No size of the program may be open."""
    x, size = _inputs(program), program.batch or 1
    try:
        session = _session(source)
        batches = x.reshape(-1, size, *x.shape[1:]) if program.batch else x
        found = [session.run(program.outputs, {program.input: batch}) for batch in batches]
    except Exception as error:  # ONNX Runtime's kinds have no common base.
        raise UnsupportedError(
            f"ONNX Runtime cannot run it, so the conversion to PyTorch cannot be checked ({first_line(error)})"
        ) from error
    with torch.no_grad(), exact_arithmetic(torch.device("cpu"), tf32=False, recurrent=False):
        converted = network.outputs(torch.from_numpy(x.astype(np.promote_types(x.dtype, np.float32))))
    halved = any(one.dtype == np.float16 for one in (x, *program.constants.values()))
    for (name, rows), parts in zip(converted.items(), zip(*found, strict=True), strict=True):
        ours, theirs = (np.asarray(one, np.float64).reshape(len(x), -1) for one in (rows.tensor, np.stack(parts)))
        if ours.shape != theirs.shape or (size == 1 and rows.shape != parts[0].shape):
            raise UnsupportedError(f"converted, its output {name!r} has a different shape than in ONNX Runtime")
        if not (finite := np.isfinite(theirs)).any():
            raise UnsupportedError(
                f"its output {name!r} is not finite on random inputs, so the conversion to PyTorch cannot be checked"
            )
        scale = np.abs(theirs).max(1, keepdims=True, where=finite, initial=0)
        allowed = (_HALF_TOLERANCE if halved else _TOLERANCE) * np.maximum(scale, 0.01 * np.median(scale))
        if (apart := finite & ~np.isclose(ours, theirs, rtol=0, atol=allowed)).any():
            raise UnsupportedError(
                f"converted, its output {name!r} differs from ONNX Runtime's: {ours[apart][0]:.6g} against "
                f"{theirs[apart][0]:.6g}"
            )


def _inputs(program: OnnxProgram) -> np.ndarray:
    """Like pixels, like standardised features, and small enough not to saturate a softmax."""
    generator, size = np.random.default_rng(0), program.batch or 1
    sizes: Any = program.sizes
    kinds = (generator.random, generator.standard_normal, lambda shape: generator.random(shape) / 100, generator.random)
    return np.stack([kinds[row % 4](sizes) for row in range(-(-4 // size) * size)]).astype(program.dtype)


def _session(source: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
