import ctypes
import subprocess
from functools import cache

import pytest
import torch

from treadle.model.cpu import kernels


@cache
def library_without(flag, folder):
    file = folder / f"kernels{flag}.so"
    subprocess.run([*kernels.COMMAND, flag, *kernels.FOLDER.glob("*.cpp"), "-o", file], check=True)
    return ctypes.CDLL(file)


@pytest.fixture(scope="module", params=["native", "AVX2", "SSE"])
def build(request, tmp_path_factory):
    """The narrower vectors too, which this CPU would otherwise never run."""
    flag = {"native": None, "AVX2": "-mno-avx512f", "SSE": "-mno-avx"}[request.param]
    assert kernels.library(), "these tests need g++"
    is_native = request.param == torch.backends.cpu.get_cpu_capability()
    with pytest.MonkeyPatch.context() as patch:
        if flag and not is_native and torch.cpu.get_capabilities()["architecture"] == "x86_64":
            library = library_without(flag, tmp_path_factory.getbasetemp())
            patch.setattr(kernels, "library", lambda: library)
        yield
