"""This side runs TRL's GRPOTrainer, and takes one step at each turn."""

import importlib
import json
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from rewards import tools_of
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, chat_template_utils
from turns import SETTINGS, finish_step, wait_for_start

SAMPLES = 8


class Turns(TrainerCallback):
    def on_log(self, args, state, control, logs, **rest):
        figures = {"reply": logs["completions/mean_length"], "no_signal": logs["frac_reward_zero_std"]}
        finish_step(1, logs["reward"], calls=logs.get("tools/call_frequency"), **figures)


module, _, name = SETTINGS["reward"].partition(":")
on_cpu = SETTINGS["device"] == "cpu"
rows = list(map(json.loads, Path(SETTINGS["data"]).read_text().splitlines()))
tokenizer, turns = AutoTokenizer.from_pretrained(SETTINGS["model"], padding_side="left"), SETTINGS.get("max_turns", 1)
if tools := tools_of(SETTINGS):  # TRL does not know this template, whose calls are written as Qwen's are.
    tokenizer.response_template = chat_template_utils.qwen3_template
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
wait_for_start()
config = GRPOConfig(
    output_dir=SETTINGS["output"],
    learning_rate=SETTINGS["lr"],
    lr_scheduler_type="constant",
    num_generations=SAMPLES,
    max_completion_length=SETTINGS["max_tokens"] * turns,
    max_tool_calling_iterations=turns - 1 if tools else None,
    per_device_train_batch_size=SETTINGS["batch"],
    gradient_accumulation_steps=SETTINGS["prompts_per_step"] * SAMPLES // SETTINGS["batch"],
    gradient_checkpointing=SETTINGS.get("gradient_checkpointing", False),
    bf16=SETTINGS["bf16"],
    shuffle_dataset=False,
    use_cpu=on_cpu,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
GRPOTrainer(
    AutoModelForCausalLM.from_pretrained(SETTINGS["model"], dtype=torch.float32 if on_cpu else torch.bfloat16),
    getattr(importlib.import_module(module), name),
    config,
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer,
    tools=tools or None,
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[Turns()],
).train()
