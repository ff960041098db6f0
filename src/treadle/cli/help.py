"""The recipe keys that are listed at the end of each command's `--help`."""

_INPUTS = "model.path data.train data.valid data.seq_len"
_RUN = "output train.steps train.epochs train.global_batch optim.lr log.to"
_LOADING = "tokenizer.path tokenizer.chat_template model.trust_remote_code"
_RUNNING = f"train.device train.precision {_LOADING}"

COMMON_KEYS = {
    "train": f"{_INPUTS} {_RUN} lora.r checkpoint.every",
    "pretrain": f"data.train data.split train.flops data.seq_len model.preset tokenizer.path tokenizer.vocab_size "
    f"{_RUN}",
    "finetune": f"{_INPUTS} data.system lora.r lora.alpha lora.targets model.load_in_4bit {_RUN}",
    "ternarize": f"{_INPUTS} ternary.own_text ternary.keep_float ternary.scale ternary.calibration_tokens "
    f"distill.teacher distill.weight {_RUN}",
    "dpo": f"{_INPUTS} preference.loss preference.beta preference.sft_weight lora.r {_RUN}",
    "grpo": f"{_INPUTS} rl.rewards rl.tools rl.environment rl.group_size rl.max_tokens rl.temperature rl.kl "
    f"rl.advantage rl.updates lora.r {_RUN}",
    "reward": f"{_INPUTS} reward.margin reward.center lora.r model.load_in_4bit {_RUN}",
    "classify": f"{_INPUTS} classify.kind classify.labels eval.best lora.r model.load_in_4bit {_RUN}",
    "plan": f"{_INPUTS} train.device train.global_batch train.micro_batch train.recompute parallel.offload "
    "parallel.context parallel.experts",
    "inspect": f"{_INPUTS} data.pack data.loss_on data.system tokenizer.chat_template",
    "tokenize": "data.train tokenizer.path tokenizer.vocab_size",
    "eval": f"data.seq_len data.loss_on {_RUNNING}",
    "predict": f"data.system eval.micro_batch {_RUNNING}",
    "generate": _RUNNING,
    "chat": _RUNNING,
    "serve": f"data.system eval.micro_batch train.int8 {_RUNNING}",
    "doctor": "model.trust_remote_code model.config model.revisions model.path",
    "export": _LOADING,
}


def common_keys(command: str) -> str:
    """Return the last paragraph of a command's help, which lists the recipe keys most often used with it."""
    return f"Common keys: {', '.join(COMMON_KEYS[command].split())}. `treadle recipes --schema` describes them all."
