"""The process in which Math-Verify runs. It is started by its path, so that it imports neither treadle nor torch.

Each line of input is a question in JSON, and gets one line of output: true or false.
"""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache

MOST_BYTES = 2 * 2**30


def main() -> None:
    # A job scheduler signals all of a job's processes, but the run still needs scores while it stops. So this process
    # ignores those signals, and exits when its input ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in force
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    logging.disable()  # Math-Verify warns that its own timeouts are off
    from math_verify import verify

    for line in sys.stdin:
        question = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, question["cpu_seconds"])  # The kernel ends this process at the limit.
        reference = _parsed(**question["reference"])
        if question["reply"] is None:
            verdict = bool(reference)
        else:
            verdict = verify(reference, _parsed(**question["reply"]), timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


@lru_cache(maxsize=256)
def _parsed(text: str, is_formula: bool) -> list:
    """Parse an answer with Math-Verify.

    A formula is read as a whole. One that can't be parsed is compared as text, rather than by a number found in it.
    """
    from math_verify import LatexExtractionConfig, parse

    if not is_formula:
        return parse(text, parsing_timeout=None)
    config = LatexExtractionConfig(boxed_match_priority=0)
    return parse(f"\\boxed{{{text}}}", [config], extraction_mode="first_match", parsing_timeout=None)


if __name__ == "__main__":
    main()
