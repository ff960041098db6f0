"""`treadle eval`: a saved model's loss on a file."""

import logging
import math
from typing import Any

from treadle import hardware
from treadle.data.batches import Batcher
from treadle.data.corpus import Corpus
from treadle.data.sources import locate_all
from treadle.data.tokenizer import token_bytes
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.errors import TreadleError
from treadle.evaluation.held_out import Score, score
from treadle.inference.saved import RUNNING_KEYS, Location, Saved, command_settings
from treadle.metrics import logs
from treadle.model import device_check
from treadle.model.assembly import takes_packed, with_loss
from treadle.model.config import row_length
from treadle.objectives.next_token import NextToken
from treadle.recipe.parsing import Overrides

log = logging.getLogger(__name__)

SCORING_KEYS = (
    "data.seq_len",
    "data.loss_on",
    "data.system",
    "data.cache",
    "data.pack",
    "data.reset_position_ids",
    "data.reset_attention_mask",
    "data.eod_mask_loss",
    "train.micro_batch",
)
ROWS_AT_ONCE = 256
MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 8192}


def evaluate(model: Location, data: Location | dict[str, Any], overrides: Overrides | None = None) -> Score:
    """Score a model on the whole of a source. `model` is a run, checkpoint, model or adapter folder, or a hub id."""
    with restoring_process(), logs.console():
        recipe = command_settings(overrides, "eval", *RUNNING_KEYS, *SCORING_KEYS).replace({"data.valid": data})
        located = locate_all(recipe.data)
        saved = Saved.find(model, recipe)
        if not recipe.data.seq_len and saved.metadata.seq_len:
            recipe = recipe.replace({"data.seq_len": saved.metadata.seq_len})
        if "data.system" not in recipe.stated_keys():
            recipe = recipe.replace({"data.system": saved.system})
        seq_len = row_length(recipe, saved.config)
        corpus = Corpus(recipe.data, saved.tokenizer, seq_len, saved.vocab_size, sources=located)
        corpus.report()
        sources = corpus.held_out("valid", pack=True)

        device, dtype = hardware.device_and_dtype(recipe.train.device, recipe.train.precision, saved.config)
        hardware.tune_allocator(device)
        is_packed = takes_packed(saved.config, seq_len, saved.trust_remote_code)
        precision = next(name for name, each in hardware.DTYPES.items() if each == dtype)
        resolved = recipe.replace({"train.precision": precision})
        if is_packed and (reason := device_check.unsupported_reason(saved.config, resolved, device, True, True)):
            log.warning("The fast path is turned off: in the self-check on %s, %s.", device.type, reason)
            is_packed = False
        wrapped = with_loss(saved.load(device, dtype), is_packed, device, dtype)
        micro_rows = None if recipe.train.micro_batch == "auto" or not is_packed else recipe.train.micro_batch
        batcher = Batcher(ROWS_AT_ONCE, micro_rows, MICRO_BATCH_TOKENS[device.type] if is_packed else 1, Ranks())
        batches = {name: batcher.first_rows(rows, len(rows)) for name, rows in sources.items()}
        result = score(wrapped, NextToken(saved.config), batches, token_bytes(saved.tokenizer), device, Ranks())
        if not math.isfinite(result.loss):
            raise TreadleError(f"The loss of {saved.path} is {result.loss}. If it is sound, try train.precision=fp32.")
        return result
