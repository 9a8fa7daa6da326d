"""Trains a LoRA adapter with transformers' Trainer. Run it again, and it resumes.

    torchrun --nproc-per-node 8 examples/trainer_lora.py --checkpoints s3://bucket/run

It needs peft: pip install "transformers>=5.27" peft
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TrainingArguments,
    set_seed,
)

from asyncckpt.integrations.transformers import AsyncCheckpointTrainer


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hub name, or a folder")
    add("--output", default="lora", help="a folder for the best adapter")
    add("--checkpoints", help="a folder or a bucket's URL (default: inside --output)")
    add("--steps", type=int, default=200)
    add("--save-every", type=int, default=50)
    return parser.parse_args()


def make_samples(tokenizer, length=64):
    """Python's language reference, cut into pieces."""
    tokens = tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, length, length)
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    args = parse_arguments()
    training_args = TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        eval_strategy="steps",
        eval_steps=args.save_every,
        save_steps=args.save_every,
        save_total_limit=2,
        load_best_model_at_end=True,
    )
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    samples = make_samples(tokenizer)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(args.model),
        LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05),
    )
    trainer = AsyncCheckpointTrainer(
        model=model,
        args=training_args,
        train_dataset=samples[8:],
        eval_dataset=samples[:8],
        processing_class=tokenizer,
        checkpoint_path=args.checkpoints,
        checkpoint_options={"preemption_signals": ["SIGTERM"]},
    )
    trainer.train(resume_from_checkpoint=trainer.has_checkpoint())
    if not trainer.checkpointer.preempted:
        trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
