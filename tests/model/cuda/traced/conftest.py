import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.model.cuda.traced.cases")

from tests.model.cuda.traced import null_gpu  # noqa: E402
from tests.model.cuda.traced.cases import MODELS  # noqa: E402

ROOT = Path(__file__).parents[4]


@pytest.fixture(scope="session")
def trace(tmp_path_factory, pytestconfig):
    folder, tracers = tmp_path_factory.mktemp("null-gpu"), {}
    environ = os.environ | null_gpu.build(folder) | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "NULL_GPU_COUNT": "2"}
    # A cache of its own, since what is tuned here must not reach a real GPU.
    environ |= {"TORCHINDUCTOR_CACHE_DIR": str(pytestconfig.cache.mkdir("null-gpu"))}

    def run(model, settings, sm=90, **options):
        if sm not in tracers or tracers[sm].poll() is not None:
            command, pipes = (
                [sys.executable, "-m", "tests.model.cuda.traced.tracer"],
                {"stdin": -1, "stdout": -1, "text": True},
            )
            tracers[sm] = subprocess.Popen(command, cwd=ROOT, env=environ | {"NULL_GPU_SM": str(sm)}, **pipes)
        case = {"config": MODELS[model] if isinstance(model, str) else model, "settings": settings, **options}
        print(json.dumps(case), file=tracers[sm].stdin, flush=True)
        if not (line := tracers[sm].stdout.readline()):
            tracers.pop(sm).kill()  # It may be slow to exit, and would fail the cases that follow.
            pytest.fail("the tracer crashed")
        result = json.loads(line)
        assert "error" not in result, result["error"]
        assert result["left_over"] < 1 << 28, "an earlier run's tensors are still alive"
        return result

    yield run
    for tracer in tracers.values():
        tracer.stdin.close()
        tracer.wait()
