import pytest
import torch

from pyclever import CleverWarning
from pyclever.backends import select
from toys import linear, quick

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))


def test_native_is_the_default_on_a_cpu():
    result = quick(linear(), torch.rand(1, 12))
    assert (result.backend, result.settings["backend_reason"]) == ("native", None)


@pytest.mark.parametrize(
    ("name", "device", "dtype", "reason"),
    [
        ("native", CUDA, torch.float32, "works on the CPU"),
        ("triton", CUDA, torch.float64, "float64"),
        ("triton", MPS, torch.float32, "works on CUDA"),
    ],
)
def test_a_named_backend_that_cannot_run_is_an_error(name, device, dtype, reason):
    with pytest.raises(ValueError, match=f"backend='{name}' cannot run.*{reason}"):
        select.choose_backend(name, device, dtype)


@pytest.mark.parametrize(("device", "dtype", "why"), [(CUDA, torch.float64, "float64"), (MPS, torch.float32, "mps")])
def test_auto_records_why_it_took_the_reference(device, dtype, why):
    chosen, reason = select.choose_backend("auto", device, dtype)
    assert chosen.NAME == "reference"
    assert why in reason


def test_auto_warns_when_triton_is_missing(monkeypatch):
    def load(name, real=select.load_backend):
        if name == "triton":
            raise ModuleNotFoundError(name="triton")
        return real(name)

    monkeypatch.setattr(select, "load_backend", load)
    with pytest.warns(CleverWarning, match="Triton is not installed"):
        assert select.choose_backend("auto", CUDA, torch.float32)[0].NAME == "reference"


def test_the_first_use_check_catches_a_wrong_kernel(monkeypatch):
    pytest.importorskip("triton")
    kernels, device = select.load_backend("triton"), CUDA if torch.cuda.is_available() else CPU
    check, real = select._disagreement.__wrapped__, kernels.sample
    assert check(device) is None
    monkeypatch.setattr(kernels, "sample", lambda out, balls, seed, start: real(out, balls, seed=seed, start=0))
    assert "disagree with the reference" in check(device)
    monkeypatch.setattr(kernels, "sample", lambda *_, **__: 1 / 0)
    assert "ZeroDivisionError" in check(device)


def test_an_old_triton_keeps_the_backend_and_loses_the_tensor_cores(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1")
    model, x = linear().to(CUDA if torch.cuda.is_available() else CPU), torch.rand(1, 12)
    assert quick(model, x, backend="triton", target="top2").backend == "triton"
    with pytest.raises(
        ValueError, match=r"needs Triton 3\.6, which comes with PyTorch 2\.10, and this is Triton 3\.5\.1"
    ):
        quick(model, x, backend="triton", engine="tensor_core")
