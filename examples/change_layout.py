"""Trains in one layout, goes on in another, and exports for `from_pretrained`.

    accelerate launch --num_processes 2 --use_deepspeed --zero_stage 3 \\
        examples/change_layout.py s3://bucket/run --steps 3 --batch-size 3
    accelerate launch --num_processes 3 --use_fsdp --fsdp_version 2 \\
        examples/change_layout.py s3://bucket/run --steps 6 --batch-size 2 --export hub

Nothing in the script knows of either layout. The global batch is 6 both times, so the
second job also goes on from the same sample. Without GPUs, start it by cpu_launch.py.
"""

import argparse
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from asyncckpt import AsyncCheckpointer, export

LENGTH = 32


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("checkpoints", help="a folder or a bucket's URL")
    add("--model", default="distilbert/distilgpt2", help="a Hub name, or a folder")
    add("--steps", type=int, required=True, help="train up to this step")
    add("--batch-size", type=int, default=2, help="for each process")
    add("--export", metavar="FOLDER", help="where to write the trained model")
    return parser.parse_args()


@torch.no_grad()
def predict(model, probe):
    model.eval()
    output = model(input_ids=probe, labels=probe)
    model.train()
    return output


def main():
    args = parse_arguments()
    accelerator = Accelerator()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]
    samples = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    probe = samples[-1:].to(accelerator.device)
    loader = DataLoader(samples[:-1], args.batch_size, drop_last=True)
    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    with AsyncCheckpointer(accelerator, args.checkpoints) as checkpointer:
        checkpoint = checkpointer.load()
        step = checkpoint.step if checkpoint else 0
        accelerator.print(
            f"step {step}: held-out loss {predict(model, probe).loss:.6f}"
        )
        while step < args.steps:
            for batch in checkpointer.batches(loader):
                accelerator.backward(model(input_ids=batch, labels=batch).loss)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if step == args.steps:
                    checkpoint = checkpointer.save(step).result()
                    break

    live = predict(model, probe)
    accelerator.print(f"step {step}: held-out loss {live.loss:.6f}")
    accelerator.end_training()

    # An export involves no other rank. `asyncckpt export` does the same from a shell.
    if args.export and accelerator.is_main_process:
        export(checkpoint, args.export)
        tokenizer.save_pretrained(args.export)
        exported = AutoModelForCausalLM.from_pretrained(args.export).to(probe.device)
        gap = (predict(exported, probe).logits - live.logits).abs().max()
        print(f"The export's logits differ from the live model's by {gap:g} at most.")


if __name__ == "__main__":
    main()
