"""This side times each step of TRL's RewardTrainer, with the same LoRA adapters as treadle's."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl import RewardConfig, RewardTrainer
from turns import SETTINGS, finish_step, wait_for_start


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, **rest):
        finish_step(SETTINGS["pairs_per_step"], logs["loss"])


tokenizer, on_cpu = AutoTokenizer.from_pretrained(SETTINGS["model"]), SETTINGS["device"] == "cpu"
roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
rows = [
    {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}
    for row in map(json.loads, Path(SETTINGS["data"]).read_text().splitlines())
]
wait_for_start()
dtype = torch.float32 if on_cpu else torch.bfloat16
config = RewardConfig(
    output_dir=SETTINGS["output"],
    num_train_epochs=1,
    learning_rate=1e-4,
    lr_scheduler_type="constant",
    per_device_train_batch_size=SETTINGS["batch"],
    gradient_accumulation_steps=SETTINGS["pairs_per_step"] // SETTINGS["batch"],
    gradient_checkpointing=SETTINGS.get("gradient_checkpointing", False),
    bf16=SETTINGS["bf16"],
    train_sampling_strategy="sequential",
    use_cpu=on_cpu,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
RewardTrainer(
    AutoModelForSequenceClassification.from_pretrained(SETTINGS["model"], num_labels=1, dtype=dtype),
    args=config,
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS"),
    callbacks=[Report],
).train()
