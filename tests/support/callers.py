"""A real model that calls tools at random without any training, and the user's code that it plays with."""

import json

import torch
from transformers import AutoModelForCausalLM

from tests.support import helpers
from treadle.data.chat.template import CHATML_TEMPLATE


def written_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CALLS = [written_call("add", number=1), written_call("add", number=2).replace(": ", ":"), written_call("add", number=0)]
MISTAKES = [written_call("exec", code="1"), '<tool_call>\n{"name": "add", "argu']

CODE = '''
import asyncio, json, os, time
from pathlib import Path


def add(number: int):
    """Add.

    Args:
        number: It.
    """
    if marker := os.environ.get("TREADLE_TEST_HANGS_AFTER"):
        if Path(marker).exists():
            Path(marker + ".reached").touch()
            time.sleep(50)
    return 6 // number


class Counter:
    def reset(self, target, **row):
        self.total, self.target = 0, int(target)
        return f" Reach {target}."

    def add(self, number: int):
        """Add.

        Args:
            number: It.
        """
        self.total += number
        return self.total

    def get_reward(self):
        return -abs(self.total - self.target)


class Game:
    async def reset(self, target):
        self.left = int(target)
        return "Speak."

    async def step(self, message):
        await asyncio.sleep(0)
        self.left -= 1
        return "Again.", float(len(message["content"]) % 2), self.left <= 0


TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


async def agent(row, client):
    messages, total = [{"role": "user", "content": row["prompt"]}], 0
    while True:
        reply = (await client.chat.completions.create(model="any", messages=messages, tools=[TOOL])).choices[0].message
        if not reply.tool_calls:
            return -abs(total - row["target"])
        messages.append(reply)
        for call in reply.tool_calls:
            total += json.loads(call.function.arguments).get("number", 0)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


def turns(completions):
    return [float(sum(message["role"] == "tool" for message in episode)) for episode in completions]
'''


def save_caller(folder, **changes):
    """Each whole call is one token, and one dimension of the embeddings keeps the head from nearly all the others."""
    tokenizer = helpers.make_tokenizer(CHATML_TEMPLATE)
    tokenizer.add_tokens([*CALLS, *MISTAKES])
    torch.manual_seed(0)
    config = helpers.tiny_config("llama", vocab_size=len(tokenizer), tie_word_embeddings=False, **changes)
    config.max_position_embeddings, config.initializer_range = 1024, 0.05
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    leads = dict.fromkeys(CALLS, 0.0) | dict.fromkeys([*MISTAKES, "a"], -0.2) | {tokenizer.eos_token: 0.3}
    model.model.embed_tokens.weight[:, 0] = config.hidden_size / 32
    model.model.norm.weight.mul_((32 / config.hidden_size) ** 0.5)
    model.lm_head.weight.mul_(2)[:, 0] = -3.0
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(list(leads)), 0] = torch.tensor(list(leads.values()))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_tasks(file, count=24):
    rows = [{"prompt": f"Task {number}.", "target": 1 + number % 4} for number in range(count)]
    return helpers.write_jsonl(file, rows)
