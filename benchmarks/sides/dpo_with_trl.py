"""An epoch of TRL's DPOTrainer, timed from its first pass through the model to the end of the last step."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer
from turns import SETTINGS, finish_step


class ReportAtTheEnd(TrainerCallback):
    def on_log(self, args, state, control, logs, **rest):
        if state.global_step == state.max_steps:
            finish_step(len(rows), logs["loss"])


roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
rows = [
    {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}
    for row in map(json.loads, Path(SETTINGS["data"]).read_text().splitlines())
]
model = AutoModelForCausalLM.from_pretrained(SETTINGS["model"], dtype=torch.float32)
first_pass = model.get_input_embeddings().register_forward_pre_hook(lambda *_: first_pass.remove() or finish_step(0, 0))
config = DPOConfig(
    output_dir=SETTINGS["output"],
    num_train_epochs=1,
    learning_rate=5e-5,
    lr_scheduler_type="constant",
    per_device_train_batch_size=SETTINGS["batch"],
    gradient_accumulation_steps=SETTINGS["pairs_per_step"] // SETTINGS["batch"],
    gradient_checkpointing=SETTINGS.get("gradient_checkpointing", False),
    precompute_ref_log_probs=SETTINGS.get("precompute_ref_log_probs", False),
    bf16=SETTINGS["bf16"],
    train_sampling_strategy="sequential",
    use_cpu=True,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
DPOTrainer(
    model, args=config, train_dataset=Dataset.from_list(rows), peft_config=lora, callbacks=[ReportAtTheEnd]
).train()
