"""This side times each step of TRL's SFTTrainer on pictures, with LoRA on the language model alone, as treadle has."""

import json
from pathlib import Path

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from tower_clock import tower_seconds
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import SFTConfig, SFTTrainer
from turns import SETTINGS, finish_step, wait_for_start


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, model, **rest):
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        finish_step(SETTINGS["rows_per_step"], logs["loss"], tower=tower_seconds(), trained=trained)


processor, tile = AutoProcessor.from_pretrained(SETTINGS["model"]), {"longest_edge": SETTINGS["edge"]}
processor.image_processor = type(processor.image_processor).from_pretrained(
    SETTINGS["model"], do_image_splitting=False, size=tile, max_image_size=tile
)
processor.image_seq_len = (SETTINGS["edge"] // 64) ** 2
data = Path(SETTINGS["data"])
rows = [
    {
        "image": str(data.parent / row["image"]),
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }
    for row in map(json.loads, data.read_text().splitlines())
]
wait_for_start()
config = SFTConfig(
    output_dir=SETTINGS["output"],
    learning_rate=2e-4,
    lr_scheduler_type="constant",
    per_device_train_batch_size=SETTINGS["batch"],
    gradient_accumulation_steps=SETTINGS["rows_per_step"] // SETTINGS["batch"],
    gradient_checkpointing=False,
    bf16=SETTINGS["bf16"],
    train_sampling_strategy="sequential",
    use_cpu=SETTINGS["device"] == "cpu",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
dtype = torch.bfloat16 if SETTINGS["bf16"] else torch.float32
SFTTrainer(
    AutoModelForImageTextToText.from_pretrained(SETTINGS["model"], dtype=dtype),
    args=config,
    train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
    processing_class=processor,
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM"),
    callbacks=[Report],
).train()
