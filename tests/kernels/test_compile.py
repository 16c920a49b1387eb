import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TENSOR_CORES = {"80": "HMMA", "90": "HGMMA"}  # The instruction of each architecture.


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """For each architecture, what the compiler's output says of each kernel."""
    pytest.importorskip("triton", minversion="3.6")
    script, folder = Path(__file__).with_name("compile_kernels.py"), tmp_path_factory.mktemp("kernels")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    compilers = {
        name: subprocess.Popen([sys.executable, script, name], env=environment, stdout=subprocess.PIPE, text=True)
        for name in TENSOR_CORES
    }
    outputs = {name: compiler.communicate()[0] for name, compiler in compilers.items()}
    assert [compiler.returncode for compiler in compilers.values()] == [0, 0]
    return {name: list(map(json.loads, output.splitlines())) for name, output in outputs.items()}


@pytest.mark.parametrize("architecture", TENSOR_CORES)
def test_every_kernel_compiles_and_fits_in_shared_memory(built, architecture):
    names = ("mass", "sample", "reduce", "differences", "product", "gather")
    assert {kernel["name"] for kernel in built[architecture]} == {f"{name}_kernel" for name in names}
    limit = {"80": 99, "90": 227}[architecture] * 1024  # The least that a card of each generation has.
    assert all(kernel["shared"] <= limit for kernel in built[architecture])


@pytest.mark.parametrize("architecture", TENSOR_CORES)
def test_products_use_tensor_cores_and_asynchronous_copies_and_spill_nothing(built, architecture):
    products = [kernel for kernel in built[architecture] if kernel["name"] == "product_kernel"]
    assert {kernel["constants"]["MODE"] for kernel in products} == {0, 1, 2, 3}
    for kernel in products:
        assert kernel["instructions"] == [TENSOR_CORES[architecture], "LDGSTS"], kernel
        assert kernel["stack"] == 0, kernel


@pytest.mark.parametrize("architecture", TENSOR_CORES)
def test_the_other_layers_spill_nothing(built, architecture):
    others = [kernel for kernel in built[architecture] if kernel["name"] in ("gather_kernel", "differences_kernel")]
    assert {kernel["constants"].get("KIND") for kernel in others} == {None, 0, 1, 2}
    assert not [kernel for kernel in others if kernel["stack"]]
