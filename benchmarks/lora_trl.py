"""TRL's side of benchmarks/lora.py: one SFTTrainer run that prints its figures as JSON."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

from treadle.hardware import tune_allocator


class EpochClock(TrainerCallback):
    def on_epoch_begin(self, *args, **kwargs):
        self.started = time.perf_counter()

    def on_epoch_end(self, *args, **kwargs):
        self.seconds = time.perf_counter() - self.started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--examples-per-step", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--packing", action="store_true")
    args = parser.parse_args()
    tune_allocator(torch.device("cpu"))  # treadle's allocator setting, so that it is not what is compared

    with Path(args.data).open(encoding="utf-8") as lines:
        pairs = [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "completion": [{"role": "assistant", "content": row["answer"]}],
            }
            for row in map(json.loads, lines)
        ]
    clock = EpochClock()
    with tempfile.TemporaryDirectory() as output:
        trainer = SFTTrainer(
            model=AutoModelForCausalLM.from_pretrained(
                args.model, dtype=torch.bfloat16 if args.bf16 else torch.float32
            ),
            train_dataset=Dataset.from_list(pairs),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[clock],
            args=SFTConfig(
                output,
                num_train_epochs=2,
                learning_rate=2e-4,
                per_device_train_batch_size=args.batch,
                gradient_accumulation_steps=args.examples_per_step // args.batch,
                gradient_checkpointing=args.recompute,
                bf16=args.bf16,
                packing=args.packing,
                max_length=512 if args.packing else 2048,
                use_cpu=True,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
        )
        trainer.train()
    tokens = sum(len(ids) for ids in trainer.train_dataset["input_ids"])
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    last_epoch = losses[len(losses) // 2 :]
    print(json.dumps({"tokens": tokens, "seconds": clock.seconds, "loss": sum(last_epoch) / len(last_epoch)}))


if __name__ == "__main__":
    main()
