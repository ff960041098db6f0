"""The `math` metric, which checks with Math-Verify whether two answers are mathematically equal.

Math-Verify runs in a separate process. Its own timeouts need the main thread, count time spent waiting for a busy CPU,
and put no bound on memory. A process, by contrast, can be given limits and be replaced when an answer exceeds them.
"""

import atexit
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from treadle.errors import InputError, MetricError
from treadle.evaluation.answers.marked_answers import is_prose, marked_answer
from treadle.evaluation.answers.scripts import UNSPACED, with_plain_symbols

log = logging.getLogger(__name__)

CPU_SECONDS = 5.0  # the limit for one comparison
_OVER_A_LIMIT = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV)  # exit codes for time, memory and stack
_WORD_OR_STOP = re.compile(rf"((?<!\S)[^\W\d_]{{2,}}[,.:!]?(?!\S)|\.(?!\S)|[\n。{UNSPACED}])")
# In "Answer:" followed by numbered steps, Math-Verify would take the first step's number for the answer.
_HEADING_OF_STEPS = re.compile(r"answer(?: is)?[:* ]{0,8}(?=\n[\s*]{0,8}\d+[.)]\** +\S)", re.IGNORECASE)
_MIXED_NUMBER = re.compile(r"^(-?\d+) +(\d+)/(\d+)$")
# This matches 1e-07, as Python writes it, but not 2e-1, in which e is Euler's number.
_SCIENTIFIC = re.compile(r"(-?[\d.]+)e(?=\d|[-+]\d\d)\+?(-?)0*(\d+)")


def same_mathematics(reply: str, reference: str) -> bool:
    """Return whether the two texts' final answers are equal. A comparison that exceeds a limit counts as unequal."""
    return _worker(os.getpid()).ask(_final_answer(reference), _final_answer(reply))


def has_mathematics(reference: str) -> bool:
    """Return whether a reference contains a mathematical answer to compare replies with.

    A formula is accepted without being parsed, which saves parsing every reference in a file.
    """
    worker, answer = _worker(os.getpid()), _final_answer(reference)
    return bool(answer["text"]) and (answer["is_formula"] or worker.ask(answer, None))


def _final_answer(text: str) -> dict:
    r"""Return a text's final answer for the worker process, and whether it is a formula or prose.

    Formulas are told apart because Math-Verify finds LaTeX only between delimiters, and would read a bare 3\sqrt{2} as
    3.
    """
    text = with_plain_symbols(text)
    marked = marked_answer(text)
    answer = marked.answer if marked else text.strip()
    if not (marked and marked.is_boxed):
        if is_prose(answer) or ("\n" in answer and "\\begin" not in answer and not answer.startswith(("$", "\\["))):
            return {"text": _delimited(_HEADING_OF_STEPS.sub("", answer)), "is_formula": False}
        answer = re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", answer.removesuffix(".").strip("*")).replace("**", "^").strip()
    answer = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", answer)
    if number := _SCIENTIFIC.fullmatch(answer):
        answer = number.expand(r"\1 \\times 10^{\2\3}")
    return {"text": answer, "is_formula": True}


def _delimited(prose: str) -> str:
    """Return the prose with a space before each number, and its LaTeX between dollar signs, as Math-Verify needs."""
    prose = re.sub(rf"(?<=[{UNSPACED}])(?=[-\d\\])", " ", prose)
    if re.search(r"\$|\\[(\[]", prose):
        return prose
    pieces = _WORD_OR_STOP.split(prose)
    return "".join(f" ${piece.strip()}$ " if re.search(r"\\[a-z]|\^", piece) else piece for piece in pieces)


class _Worker:
    """A process that runs math_worker.py. It is started by the first question, and restarted after it has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None
        self._lock = threading.Lock()

    def ask(self, reference: dict, reply: dict | None) -> bool:
        """Return whether the reply equals the reference, or, if `reply` is None, whether the reference parses."""
        question = json.dumps({"reference": reference, "reply": reply, "cpu_seconds": CPU_SECONDS})
        with self._lock:
            try:
                if verdict := self._exchange(question):
                    return json.loads(verdict)
            except BaseException:  # After an interrupt, this answer would be mistaken for that of the next question.
                self.stop()
                raise
            exit_code = self.stop(at_once=False)
        if exit_code not in _OVER_A_LIMIT:
            raise MetricError(f"The process that runs Math-Verify for the metric math ended with code {exit_code}.")
        log.info("math gave up on %.60r as too costly to compare, so it counts as wrong.", (reply or reference)["text"])
        return False

    def _exchange(self, question: str) -> bytes:
        """Return the line that answers the question, which is empty if the process has ended."""
        if self._process is None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{question}\n".encode())
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def stop(self, *, at_once: bool = True) -> int | None:
        """End the process, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        if at_once:
            process.kill()
        process.communicate()
        return process.returncode


@cache
def _worker(process_id: int) -> _Worker:
    """Return the worker of the process with this id. A forked process needs its own, to avoid sharing pipes."""
    if find_spec("math_verify") is None:
        raise InputError("The metric math needs Math-Verify. Install it with: pip install math-verify")
    worker = _Worker()
    atexit.register(lambda: os.getpid() == process_id and worker.stop())
    return worker
