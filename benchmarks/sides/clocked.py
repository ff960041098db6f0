"""The `treadle` command, which then prints the seconds that it spent on batches, logs and saving."""

import atexit
import time

from treadle.cli import main
from treadle.data.batches import Batcher
from treadle.export.folder import ModelWriter
from treadle.training import hooks

spans = []


def clocked(function):
    def run(*arguments, **options):
        started = time.perf_counter()
        result = function(*arguments, **options)
        spans.append(time.perf_counter() - started)
        return result

    return run


for owner, name in [
    (Batcher, "step"),
    (hooks.LogSteps, "__call__"),
    (hooks.SaveCheckpoints, "__call__"),
    (hooks.SaveCheckpoints, "save"),
    (ModelWriter, "save"),
]:
    setattr(owner, name, clocked(getattr(owner, name)))
atexit.register(lambda: print(sum(spans)))
main()
