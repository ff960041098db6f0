"""Trainers that take turns, one step each, so that a machine's slow minutes fall on all of them alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from treadle.metrics.gauges import peak_flops

SIDES = Path(__file__).with_name("sides")
# treadle's own setting for glibc, given to every side, so that it is not what is compared.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "GLIBC_TUNABLES": "glibc.malloc.mxfast=0"}
SWEEP_STEPS = 2


@dataclass
class Side:
    name: str
    script: str
    settings: dict
    python: str = sys.executable
    family: str | None = None  # of a family's settings, only the fastest goes on to the race
    allocator: bool = True
    only_shown: bool = False  # known to be slow, so it takes one timed step
    seconds_to_first_step: float | None = None
    steps: list[dict] = field(default_factory=list)

    def start(self):
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name) / "log"
        settings = json.dumps(self.settings | {"output": f"{self._scratch.name}/run"}, default=str)
        started = time.perf_counter()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [self.python, SIDES / self.script, settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | (ALLOCATOR if self.allocator else {}),
            )
        self.first, self.steps = self._report(), []
        # A second start finds its compiled code ready, so only the first counts.
        self.seconds_to_first_step = self.seconds_to_first_step or time.perf_counter() - started

    def step(self):
        print(file=self._process.stdin, flush=True)
        self.steps.append(self._report())

    def stop(self):
        self._process.stdin.close()
        self._process.wait()
        self._scratch.cleanup()

    def run_alone(self, steps):
        self.start()
        for _ in range(steps):
            self.step()
        self.stop()

    @property
    def speeds(self):
        return [step["tokens"] / step["seconds"] for step in self.steps]

    @property
    def memory(self):
        return self.steps[-1]["memory"]

    def _report(self):
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.name} failed:\n{self._log.read_text()[-4000:]}")
        print(f"  {self.name}: {line}", end="", file=sys.stderr)
        return json.loads(line)


def race(sides, steps, device, dtype):
    """Runs an untimed step and `steps` timed ones. Returns the matmul peak, as measured between the rounds."""
    if device.type == "cuda":  # they would not fit on it together
        for side in sides:
            side.run_alone(steps)
        return peak_flops(device, dtype)
    swept = [side for side in sides if side.family and sum(other.family == side.family for other in sides) > 1]
    for side in swept:  # one at a time, as a whole sweep does not fit in memory
        side.run_alone(1 if side.only_shown else SWEEP_STEPS)
    running, peaks = [side for side in sides if side not in swept or side is fastest(swept, side.family)], []
    for side in running:
        side.start()
    for _ in range(steps):
        for side in running:
            side.step()
            peaks.append(peak_flops.__wrapped__(device, dtype, 0.2))
    for side in running:
        side.stop()
    return median(peaks)


def fastest(sides, family):
    return max(
        (side for side in sides if side.family == family), key=lambda side: (len(side.steps), median(side.speeds))
    )


def lead(side, other):
    """The median of the rounds' ratios of speed."""
    return median(mine / theirs for mine, theirs in zip(side.speeds, other.speeds, strict=False))
