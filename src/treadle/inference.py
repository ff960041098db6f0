"""Scoring and sampling a trained model."""

import logging
import math
import os
from typing import Any

import torch

from treadle import hardware
from treadle.data.batches import Batcher
from treadle.data.corpus import Corpus
from treadle.data.sources import locate
from treadle.data.tokenizer import token_bytes
from treadle.errors import InputError, TreadleError, first_line
from treadle.evaluation import Score, score
from treadle.inputs import row_length
from treadle.metrics import logs
from treadle.model.assembly import make_scorer
from treadle.model.config import context_length
from treadle.model.scorer import NextToken
from treadle.model.sizing import Footprint
from treadle.ranks import Ranks
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides, leaves, overridden, parse_overrides
from treadle.saved import Saved, command_settings

log = logging.getLogger(__name__)

RUNNING_KEYS = ("train.device", "train.precision")
SCORING_KEYS = (
    "data.seq_len",
    "data.loss_on",
    "data.cache",
    "data.pack",
    "data.reset_position_ids",
    "data.reset_attention_mask",
    "data.eod_mask_loss",
    "train.micro_batch",
)
ROWS_AT_ONCE = 256

Location = str | os.PathLike[str]


def evaluate(model: Location, data: Location | dict[str, Any], overrides: Overrides | None = None) -> Score:
    """Score a model on the whole of a source. `model` is a run, checkpoint, model or adapter folder, or a hub id."""
    with logs.console():
        recipe = command_settings(overrides, "eval", *RUNNING_KEYS, *SCORING_KEYS).replace({"data.valid": data})
        locate(recipe.data.valid, "valid")
        saved = Saved.find(model, recipe)
        if not recipe.data.seq_len and saved.notes.seq_len:
            recipe = recipe.replace({"data.seq_len": saved.notes.seq_len})
        seq_len = row_length(recipe, saved.config)
        corpus = Corpus(recipe.data, saved.tokenizer, seq_len, saved.vocab_size)
        corpus.report()
        sources = corpus.held_out("valid", pack=True)

        device, dtype = _device_and_dtype(recipe, saved)
        hardware.tune_allocator(device)
        scorer = make_scorer(saved.load(device, dtype), seq_len, device, dtype, recipe.model.trust_remote_code)
        micro_batch, memory = recipe.train.micro_batch, hardware.memory_bytes(device)
        micro_tokens = Footprint.of(scorer.model).micro_tokens(device, memory, dtype, recompute=True)
        batcher = Batcher(ROWS_AT_ONCE, None if micro_batch == "auto" else micro_batch, micro_tokens, Ranks())
        batches = {name: batcher.first_rows(rows, len(rows)) for name, rows in sources.items()}
        result = score(scorer, NextToken(saved.config), batches, token_bytes(saved.tokenizer), device, Ranks())
        if not math.isfinite(result.loss):
            raise TreadleError(f"The loss of {saved.path} is {result.loss}. If it is sound, try train.precision=fp32.")
        return result


def generate(
    model: Location,
    prompt: str,
    *,
    max_tokens: int = 256,
    temperature: float = 0.8,
    raw: bool = False,
    seed: int | None = None,
    overrides: Overrides | None = None,
) -> str:
    """The reply to `prompt`, or what follows it if `raw` or the model was trained on plain text. 0 is greedy."""
    if max_tokens < 1 or not temperature >= 0:
        raise InputError("--max-tokens must be at least 1, and --temperature at least 0.")
    if prompt.encode(errors="replace").decode() != prompt:
        raise InputError("--prompt is not UTF-8 text. Check the terminal's encoding.")
    with logs.console():
        recipe = command_settings(overrides, "generate", *RUNNING_KEYS)
        saved = Saved.find(model, recipe)
        tokenizer = saved.tokenizer
        is_chat = bool(tokenizer.chat_template) and saved.notes.chat is not False and not raw
        if is_chat:
            try:
                prompt = tokenizer.apply_chat_template(
                    [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
                )
            except Exception as error:  # a template can raise anything
                raise InputError(f"The chat template failed: {first_line(error)} --raw does without it.") from None
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        ids = tokenizer.encode(prompt, add_special_tokens=not is_chat) or [start]
        if max(ids) >= saved.vocab_size:
            raise InputError(f"The prompt has token id {max(ids)}, beyond the embeddings. Check tokenizer.path.")
        device, dtype = _device_and_dtype(recipe, saved)
        network = saved.load(device, dtype)
        if seed is not None:
            torch.manual_seed(seed % 2**64)
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            new = _continue(network, ids, max_tokens, temperature)
        # Decoded with the prompt, because some tokenizers drop the space at the start of a text.
        before, after = (tokenizer.decode(part, skip_special_tokens=True) for part in (ids, ids + new))
        return after.removeprefix(before)


def _continue(model: Any, ids: list[int], max_tokens: int, temperature: float) -> list[int]:
    """New tokens, without the one that stops them. Past the model's context, the window slides on by half."""
    context = context_length(model.config) or len(ids) + max_tokens
    if len(ids) >= context:
        raise InputError(f"The prompt has {len(ids)} tokens, and the model's context is {context}. Shorten it.")
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    sampling = {"do_sample": True, "temperature": temperature} if temperature > 1e-5 else {"do_sample": False}
    new: list[int] = []
    window = ids
    while len(new) < max_tokens:
        inputs = torch.tensor([window], device=model.device)
        room = min(max_tokens - len(new), context - len(window))
        output = model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=room, use_cache=True, **sampling
        )
        new += output[0, len(window) :].tolist()
        if new[-1] in stops:
            return new[:-1]
        window = (ids + new)[-(context // 2) :]
    log.info("Stopped at --max-tokens %d.", max_tokens)
    return new


def _device_and_dtype(recipe: Recipe, saved: Saved) -> tuple[torch.device, torch.dtype]:
    device = hardware.choose_device(recipe.train.device)
    return device, hardware.DTYPES[hardware.choose_precision(recipe.train.precision, device, saved.config)]
