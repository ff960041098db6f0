"""This side of `make gpu-estimate` decodes on the null GPU, and prints the counts and times of its steps as JSON."""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.model.cuda.traced import decoding, meter
from treadle import Engine
from treadle.model.cuda.graphs import Recorder

SETTINGS = json.loads(sys.argv[1])
KERNEL_SECONDS = 2e-6  # an assumption for the shortest kernel, as most of decoding's have almost nothing to do


def record(recorder, work, record=Recorder.record):
    replay = record(recorder, work)
    return lambda: work() if meter.Meter.active else replay()  # The meter can't see into a graph.


def priced(served, replies):
    engine, steps = Engine(served, True), meter.Steps(SETTINGS["length"], KERNEL_SECONDS)
    decoding.warm_up(engine, replies, "sampled", SETTINGS["length"], 64)
    for _ in range(meter.STEPS):
        engine.step()
        steps.end_step()
    return steps.figures() | {"replies": replies}


with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
    patch.setattr(Recorder, "record", record)
    served = decoding.saved_adapter(patch, Path(scratch), SETTINGS["config"]).served
    found = {
        f"{replies} at once, {name}": priced(replace(served, records_graphs=has_graphs), replies)
        for replies in SETTINGS["replies"]
        for name, has_graphs in (("graphs", True), ("no graphs", False))
    }
print(json.dumps(found))
