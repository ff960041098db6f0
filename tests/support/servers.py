"""The real server, in a thread of the test's own process and on a free loopback port."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from treadle.inference.serving import open_server


@contextmanager
def running_server(model, overrides=("train.device=cpu", "train.precision=fp32"), **options):
    """Takes the arguments of `treadle.serve`, and yields the `Server`, whose `engine` a test may look at."""
    with open_server(model, overrides, port=0, **options) as server, ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run)
        try:
            yield server
        finally:
            server.stop()
            running.result()


@contextmanager
def serving(*arguments, **options):
    """Takes the arguments of `treadle.serve`, and yields the server's URL, without /v1."""
    with running_server(*arguments, **options) as server:
        yield server.url


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
