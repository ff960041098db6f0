"""Builds null_gpu.cpp against this environment's CUDA build of torch."""

import re
import subprocess
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")
PACKAGES = Path(sysconfig.get_path("purelib"))
ONLY_IN_TRITON = ["cuCtxGetLimit", "cuCtxSetLimit", "cuLaunchKernelEx", "cuOccupancyMaxActiveClusters"]


def build(folder):
    """Returns the variables under which a new process has the null GPU."""
    callers = [
        PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "caffe2_nvrtc", "torch_python")
    ]
    assert all(map(Path.exists, callers)), "these tests need a CUDA build of torch; `make test-floor` installs one"
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *callers], text=True)
    called = set(re.findall(r" U ((?:_*cuda|cublas|cu)[A-Z]\w+)", imported)) | set(ONLY_IN_TRITON)
    # Weak, so that those which null_gpu.cpp defines win.
    stubs = [
        f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in sorted(called) if "Register" not in name
    ]
    (folder / "stubs.c").write_text("".join(stubs))
    library = folder / "libcuda.so.1"
    # NVIDIA's runtime wheel lacks the crt/ headers, which Triton ships.
    headers = [*PACKAGES.glob("nvidia/cu[0-9]*/include"), PACKAGES / "triton/backends/nvidia/include"]
    options = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in headers)]
    subprocess.run(["g++", *options, SOURCE, "-x", "c", folder / "stubs.c", "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0"}
