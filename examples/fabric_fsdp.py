"""Trains a small sharded model with Lightning Fabric. Run it again, and it resumes.

    python examples/fabric_fsdp.py --devices 8 --checkpoints s3://bucket/run

It needs Fabric: pip install lightning-fabric. With the whole of Lightning, import from
`lightning.fabric` instead.
"""

import argparse
from pydoc_data.topics import topics

import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from asyncckpt import AsyncCheckpointer

CONTEXT = 32


class ByteModel(nn.Module):
    """Predicts each next byte of a text."""

    def __init__(self, width=64, depth=2):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.position = nn.Parameter(torch.zeros(CONTEXT, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
            for _ in range(depth)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, text):
        x = self.embed(text[:, :-1]) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).mT, text[:, 1:])


def shard(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--devices", type=int, default=2)
    add("--checkpoints", default="async-checkpoints", help="a folder or a bucket's URL")
    add("--epochs", type=int, default=3)
    add("--samples", type=int, default=4096, help="in an epoch")
    add("--save-every", type=int, default=100)
    return parser.parse_args()


def main():
    args = parse_arguments()
    strategy = ModelParallelStrategy(
        shard, data_parallel_size=args.devices, tensor_parallel_size=1
    )
    fabric = Fabric(devices=args.devices, strategy=strategy)
    fabric.launch()
    fabric.seed_everything(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    samples = text.unfold(0, CONTEXT + 1, CONTEXT)[: args.samples]
    loader = fabric.setup_dataloaders(DataLoader(samples, 8, shuffle=True))
    model = fabric.setup(ByteModel())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=3e-3))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
    torch.manual_seed(fabric.global_rank)  # for dropout

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with AsyncCheckpointer(state, args.checkpoints, keep_last=2) as checkpointer:
        resumed = checkpointer.load()
        step = resumed.step if resumed else 0
        for batch in checkpointer.batches(loader, epochs=args.epochs):
            loss = model(batch)
            fabric.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            fabric.print(f"step {step}: loss {loss.item():.9g}", flush=True)
            if step % args.save_every == 0:
                checkpointer.save(step)
    fabric.barrier()


if __name__ == "__main__":
    main()
