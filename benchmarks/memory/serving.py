"""Watch the resident memory of a real `treadle serve` over many varied requests, with a tiny random model.

Some requests are streamed, some are abandoned midway, some are held to a schema, and some are bad.
"""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.harness.measure import machine
from treadle.data.chat.template import CHATML_TEMPLATE

KINDS = ("chat", "chat", "streamed", "streamed", "abandoned", "scored", "schema", "bad")
EXPECTED_STATUS = dict.fromkeys(KINDS, 200) | {"bad": 400}
REPORTS = 10


def save_model(folder):
    tokens = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(tokens[:2])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[1], chat_template=CHATML_TEMPLATE)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=len(tokens), eos_token_id=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def send(port, number):
    """Send the request with this number, and return its kind and its status."""
    draw = random.Random(number)
    kind, text = draw.choice(KINDS), draw.randbytes(draw.randint(1, 40)).hex()
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": draw.randint(1, 24)}
    body = {
        "chat": chat | {"n": draw.randint(1, 3), "stop": text[:2]},
        "streamed": chat | {"stream": True, "logprobs": True, "top_logprobs": 2},
        "abandoned": chat | {"stream": True, "max_tokens": 1000, "ignore_eos": True},
        "scored": {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": 1},
        "schema": chat | {"structured_outputs": {"json": {"type": "integer", "maximum": number}}},
        "bad": chat | {text: 1},
    }[kind]
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/v1/completions" if "prompt" in body else "/v1/chat/completions", json.dumps(body))
        with connection.getresponse() as response:
            response.read(1 if kind == "abandoned" else None)
            return kind, response.status


def watch(server, requests, clients):
    for line in server.stderr:
        if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
            break
        print(line, end="", file=sys.stderr)
    else:
        sys.exit("The server did not start.")
    outcomes, memory = Counter(), psutil.Process(server.pid).memory_info
    print(f"{'Requests':>8}  Resident MB\n{0:8}  {memory().rss / 1e6:11.1f}")
    with ThreadPoolExecutor(clients) as threads:
        for report in range(REPORTS):
            numbers = range(requests * report // REPORTS, requests * (report + 1) // REPORTS)
            outcomes.update(threads.map(partial(send, int(found[1])), numbers))
            print(f"{numbers.stop:8}  {memory().rss / 1e6:11.1f}", flush=True)
    print(", ".join(f"{count} {kind} ({status})" for (kind, status), count in sorted(outcomes.items())))
    if any(status != EXPECTED_STATUS[kind] for kind, status in outcomes):
        sys.exit("Some requests got the wrong status.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        command = [sys.executable, "-m", "treadle", "serve", folder, "--port", "0", "train.device=cpu"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                watch(server, arguments.requests, arguments.clients)
            finally:
                server.terminate()
                print(server.stderr.read(), end="", file=sys.stderr)
        print(f"The server's exit code was {server.returncode}.")


if __name__ == "__main__":
    main()
