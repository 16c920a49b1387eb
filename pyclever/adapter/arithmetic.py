"""PyTorch's settings for precision and repeatability, for the length of a measurement."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from pyclever.adapter.threads import shared
from pyclever.compiled import core

# PyTorch 2.9 added a flag for each kind of operation, beside the old ones for all.
HAS_PRECISION_FLAGS = hasattr(torch.backends, "fp32_precision")


@contextmanager
def exact_arithmetic(device: torch.device, *, tf32: bool, recurrent: bool) -> Iterator[None]:
    """Undo the caller's autocast and reduced-precision settings, make cuDNN repeatable, and flush subnormals.

    What the caller compiled runs eagerly, which also saves compiling it again for each size of chunk.
    """
    backends: Any = torch.backends
    with ExitStack() as undo:

        def change(owner: Any, name: str, value: Any) -> None:
            undo.enter_context(shared((id(owner), name), lambda: _changed(owner, name, value)))

        if "torch._dynamo" in sys.modules:  # Compiled code frees what a second rival's backward pass needs.
            undo.enter_context(shared("eager", lambda: torch.compiler.set_stance("force_eager")))
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            undo.enter_context(shared("float32", lambda: cuda_float32(tf32=False)))
            if tf32:
                undo.enter_context(shared("tf32", lambda: cuda_float32(tf32=True)))
            change(backends.cudnn, "deterministic", True)
            change(backends.cudnn, "benchmark", False)
            if recurrent:  # cuDNN's recurrent layers have no backward pass in eval mode.
                change(backends.cudnn, "enabled", False)
        elif device.type == "cpu":
            # Weight decay leaves subnormal weights, which make a network up to seven times as slow on Intel's cores.
            with suppress(ImportError):  # The reference backend needs no core.
                flush, threads = core().flush_subnormals, torch.get_num_threads()
                undo.callback(flush, flush(True, threads), threads)
            if HAS_PRECISION_FLAGS:
                for operation in (backends.mkldnn.matmul, backends.mkldnn.conv):
                    if operation.fp32_precision != "none":
                        change(operation, "fp32_precision", "ieee")
            else:
                undo.enter_context(shared("matmul", lambda: _matmul_precision("highest")))
        if torch.amp.is_autocast_available(device.type):
            undo.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def _changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    with ExitStack() as undo:
        if getattr(owner, name) != value:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision(precision)
        yield


@contextmanager
def cuda_float32(*, tf32: bool) -> Iterator[None]:
    """Switch TF32 on or off. PyTorch has an old and a new set of flags, and the old raise if the two disagree."""
    backends: Any = torch.backends
    operations = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn) if HAS_PRECISION_FLAGS else ()
    with ExitStack() as undo:
        for operation in (*operations, backends.mkldnn.matmul) if HAS_PRECISION_FLAGS else ():
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        with suppress(RuntimeError):  # They disagree already, so nobody reads the old ones.
            undo.enter_context(_matmul_precision("high" if tf32 else "highest"))
        with suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = tf32
        for operation in operations:
            operation.fp32_precision = "tf32" if tf32 else "ieee"
        yield
