"""Context managers that change what a measurement needs changed, and put everything back."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyclever.adapter.threads import exclusive, is_only_thread, shared
from pyclever.compiled import core

_MODES = ("train", "eval")


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode with frozen weights.

    Threads whose modules have a part or a weight in common take turns, or one would restore the other's changes.
    """
    parts = list(module.modules())
    with exclusive({*map(id, parts), *map(id, module.parameters())}), ExitStack() as undo:
        for part in parts:
            if hasattr(part, "training"):  # A frozen TorchScript module has no mode.
                undo.callback(setattr, part, "training", part.training)
            _keep_buffers(part, undo)
        # Part by part: train() on the whole would for a moment switch on a part that others use in eval mode.
        for part in (part for part in parts if getattr(part, "training", False)):
            if all(getattr(getattr(part, name), "__func__", None) is getattr(nn.Module, name) for name in _MODES):
                part.training = False
                continue
            # An exported module's mode is fixed. The probe finds out if that is training mode.
            with suppress(NotImplementedError):
                part.eval()
                undo.callback(part.train, True)  # It is overridden, and may do more than set the flag.
        for weight in module.parameters():
            if weight.requires_grad and weight.is_leaf:
                undo.callback(weight.requires_grad_, True)
                weight.requires_grad_(False)
        yield


@contextmanager
def watching_modules(known: nn.Module | None) -> Iterator[list[nn.Module]]:
    """List the modules that run in this thread and are no part of `known`, and restore their buffers on exit."""
    hidden: list[nn.Module] = []
    parts = [] if known is None else list(known.modules())
    seen, thread = {id(part) for part in parts}, threading.get_ident()
    with ExitStack() as undo:

        def notice(module: nn.Module, _: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread and id(module) not in seen:
                seen.add(id(module))
                hidden.append(module)
                _keep_buffers(module, undo)

        if not any(hasattr(part, "_orig_mod") for part in parts):  # A compiled module objects to global hooks.
            undo.enter_context(nn.modules.module.register_module_forward_pre_hook(notice))
        yield hidden


def has_hooks(module: nn.Module) -> bool:
    """Whether any hook would run with the module, other than one of ``watching_modules`` in another thread."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    tables = [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]
    tables += [getattr(part, f"_{kind}") for part in module.modules() for kind in kinds]
    return any(getattr(hook, "__module__", None) != __name__ for table in tables for hook in list(table.values()))


def attributes(function: Any) -> list[Any]:
    """Enough of a module's attributes to notice a counter, a log or a running statistic."""

    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        return len(value) if isinstance(value, list | dict | set) else value if isinstance(value, int | float) else None

    parts = function.modules() if isinstance(function, nn.Module) else ()
    return [summary(value) for part in parts for value in (*vars(part).values(), *part.buffers(recurse=False))]


def _keep_buffers(module: nn.Module, undo: ExitStack) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.layout == torch.strided:
            undo.callback(_restore_buffer, module, name, buffer, buffer.detach().clone())


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, saved: Tensor) -> None:
    current = getattr(module, name, None)
    if getattr(current, "shape", None) != saved.shape:
        return  # A cache that the module has regrown: its other attributes now describe the new one.
    if current is not buffer:
        setattr(module, name, buffer)
    if not torch.equal(buffer, saved):
        buffer.data.copy_(saved)


@contextmanager
def random_state_kept(device: torch.device, needed: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Restore the global generators of PyTorch, NumPy and Python, which a random model draws from.

    That makes other threads' numbers repeat. So where there are any, it happens only if it was `needed` in the end.
    """
    generators: Any = torch.get_device_module(device) if device.type != "cpu" else None
    on_device = generators.get_rng_state(device) if generators else None
    python, numpy, own, alone = random.getstate(), np.random.get_state(), torch.get_rng_state(), is_only_thread()
    try:
        yield
    finally:
        if alone or needed():
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(own)
            if generators:
                generators.set_rng_state(on_device, device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with random_state_kept(device):
        seed_generators(seed, device)
        yield


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators that ``random_state_kept`` restores, and no others."""
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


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
            for operation in (backends.mkldnn.matmul, backends.mkldnn.conv):
                if operation.fp32_precision != "none":
                    change(operation, "fp32_precision", "ieee")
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
def cuda_float32(*, tf32: bool) -> Iterator[None]:
    """Switch TF32 on or off. PyTorch has an old and a new set of flags, and the old raise if the two disagree."""
    backends: Any = torch.backends
    operations = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    with ExitStack() as undo:
        for operation in (*operations, backends.mkldnn.matmul):
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        with suppress(RuntimeError):  # They disagree already, so nobody reads the old ones.
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        with suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = tf32
        for operation in operations:
            operation.fp32_precision = "tf32" if tf32 else "ieee"
        yield
