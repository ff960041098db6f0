"""What every side of a race does: report a step, then wait for its next turn. It needs nothing of treadle."""

import json
import os
import resource
import sys
import time

import torch

SETTINGS = json.loads(sys.argv[1])
_reports = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # what a trainer prints is not a report
_started = time.perf_counter()


def finish_step(tokens, loss, **more):
    global _started
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        memory = torch.cuda.max_memory_allocated()
    report = {"tokens": tokens, "seconds": time.perf_counter() - _started, "loss": loss, "memory": memory, **more}
    print(json.dumps(report), file=_reports, flush=True)
    if not sys.stdin.readline():
        os._exit(0)
    _started = time.perf_counter()
