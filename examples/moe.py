"""Trains a mixture of experts, goes on with other ranks, and exports it for inference.

    torchrun --nproc-per-node 4 examples/moe.py run --steps 3 --ep-size 2
    torchrun --nproc-per-node 2 examples/moe.py run --steps 6 --ep-size 2 --export hub

transformers shards the model as it loads it: FSDP over all ranks, and the experts over
groups of --ep-size. The global batch is 12 both times, so the second job also goes on
from the same sample. It runs on GPUs, and without them on the CPU.
"""

import argparse
import os
import tempfile
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.distributed import DistributedConfig

from asyncckpt import AsyncCheckpointer, export

LENGTH, GLOBAL_BATCH = 32, 12
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CONFIG = Qwen3MoeConfig(
    vocab_size=256,  # one token for each byte
    hidden_size=32,
    moe_intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=12,
    num_experts_per_tok=2,
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("checkpoints", help="a folder or a bucket's URL")
    add("--steps", type=int, required=True, help="train up to this step")
    add("--ep-size", type=int, default=RANKS, help="ranks that share out the experts")
    add("--export", metavar="FOLDER", help="where to export the last checkpoint")
    add("--save-pretrained", metavar="FOLDER", help="also gather the model, to compare")
    return parser.parse_args()


def sharded_model(ep_size):
    """A small random Qwen3-MoE. For a real one, give from_pretrained its Hub name."""
    sharding = DistributedConfig(fsdp_size=RANKS, ep_size=ep_size)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(CONFIG).save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=sharding)


@torch.no_grad()
def report(step, model, probe):
    model.eval()
    loss = model(input_ids=probe, labels=probe).loss
    model.train()
    if RANK == 0:
        print(f"step {step}: held-out loss {loss:.6f}")


def main():
    args = parse_arguments()
    model = sharded_model(args.ep_size)  # This also starts the process group.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    text = "\n".join(topics.values()).encode()
    samples = torch.tensor(list(text)).unfold(0, LENGTH, LENGTH)
    samples, probe = samples[:-1], samples[-1:].to(model.device)
    sampler = DistributedSampler(samples, RANKS, RANK)
    loader = DataLoader(samples, GLOBAL_BATCH // RANKS, sampler=sampler, drop_last=True)

    state = {"model": model, "optimizer": optimizer}
    with AsyncCheckpointer(state, args.checkpoints) as checkpointer:
        checkpoint = checkpointer.load()
        step = checkpoint.step if checkpoint else 0
        report(step, model, probe)
        while step < args.steps:
            for batch in checkpointer.batches(loader):
                ids = batch.to(model.device)
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if step == args.steps:
                    checkpoint = checkpointer.save(step).result()
                    break

    report(step, model, probe)
    if args.save_pretrained:
        model.save_pretrained(args.save_pretrained)
    if dist.is_initialized():
        dist.destroy_process_group()

    # The live model holds each layer's experts as one tensor. The original format has
    # one for each expert. An export gathers nothing, and involves no other rank.
    if args.export and RANK == 0:
        export(checkpoint, args.export, original_format=True)


if __name__ == "__main__":
    main()
