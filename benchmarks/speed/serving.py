"""Race `treadle serve` against llama-server over HTTP, with one stream and with 32, in 16 bits and in 8.

docs/benchmarks.md describes the method. llama.cpp must be built for this CPU, or the race says nothing.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

from benchmarks.harness.measure import machine, print_row, print_table
from benchmarks.speed.sampling import MODEL, questions

REPLY_TOKENS = 128
WORKS = {1: 3, 32: 32}  # the number of prompts, by the number of streams
FORMATS = {"16 bits": ([], ["f16", "bf16"]), "8 bits": (["train.int8=true"], ["q8_0"])}  # treadle's keys, GGUF's types
START_SECONDS = 120


@contextmanager
def running(command, log):
    """Start a server on a free loopback port, and yield its address once it answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)], stdout=output, stderr=output
        )
    try:
        address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
        while not is_up(address):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.2)
        yield address
    finally:
        process.kill()
        process.wait()


def is_up(address):
    with suppress(OSError), urlopen(f"{address}/health", timeout=5):
        return True
    return False


def complete(address, prompt, tokens):
    """Ask for a greedy reply of exactly `tokens` tokens, and read it as a stream."""
    body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    request = Request(f"{address}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=600) as response:
        *_, last = (line for line in response if line.startswith(b"data: {"))
    assert json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"] == tokens, last


def speed(address, prompts, streams):
    """Return the replies' tokens a second. The time includes the prompts."""
    complete(address, prompts[0][:4], 8)
    started = time.perf_counter()
    with ThreadPoolExecutor(streams) as clients:
        list(clients.map(lambda prompt: complete(address, prompt, REPLY_TOKENS), prompts))
    return REPLY_TOKENS * len(prompts) / (time.perf_counter() - started)


def main():
    import torch
    from transformers import AutoTokenizer

    import treadle

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", default="llama-server", help="the path of that program")
    parser.add_argument("--only", choices=FORMATS, nargs="*", default=list(FORMATS))
    args = parser.parse_args()
    chats = [[{"role": "user", "content": question}] for question in questions(sum(WORKS.values()))]
    ids = iter(AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
    prompts = {streams: [next(ids) for _ in range(count)] for streams, count in WORKS.items()}
    print(machine(), "\n")
    print_table(["Weights", "Server", *(f"Tokens/s, {streams} at once" for streams in WORKS)], [])
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "server.log")
        for name in args.only:
            keys, types = FORMATS[name]
            with running([sys.executable, "-m", "treadle", "serve", MODEL, "train.device=cpu", *keys], log) as address:
                print_row([name, "treadle", *(f"{speed(address, prompts[streams], streams):.1f}" for streams in WORKS)])
            for dtype in types:
                file, speeds = treadle.export_model(MODEL, "gguf", Path(scratch, f"{dtype}.gguf"), dtype=dtype), []
                for streams in WORKS:
                    sizes = "--parallel", streams, "--ctx-size", 512 * streams, "--threads", torch.get_num_threads()
                    with running([args.llama_server, "--model", file, "--device", "none", *sizes], log) as address:
                        speeds.append(f"{speed(address, prompts[streams], streams):.1f}")
                print_row([name, f"llama-server, {dtype}", *speeds])
        abilities = re.search(r"CPU : (.*)", log.read_text())[1]
    print(f"\nllama.cpp was built with: {abilities}")
    if "AVX" in torch.backends.cpu.get_cpu_capability() and "AVX" not in abilities:
        sys.exit("That build leaves this CPU's vector instructions unused, so its figures are too low to compare.")


if __name__ == "__main__":
    main()
