"""Trains a small model with Lightning's Trainer. Run it again, and it resumes.

    python examples/lightning_trainer.py --devices 8 --checkpoints s3://bucket/run

It needs Lightning: pip install lightning
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from asyncckpt import Best
from asyncckpt.integrations.lightning import AsyncCheckpoint

CONTEXT = 16


class NextByte(L.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.net = nn.Sequential(
            nn.Embedding(256, width),
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(CONTEXT * width, 256),
        )

    def forward(self, text):
        return nn.functional.cross_entropy(self.net(text[:, :-1]), text[:, -1])

    def training_step(self, batch):
        loss = self(batch)
        self.print(f"step {self.global_step + 1}: loss {loss.item():.9g}")
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--devices", type=int, default=2)
    add("--checkpoints", default="async-checkpoints", help="a folder or a bucket's URL")
    add("--steps", type=int, default=500)
    add("--samples", type=int, default=4096, help="in an epoch")
    args = parser.parse_args()

    L.seed_everything(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    samples = text.unfold(0, CONTEXT + 1, CONTEXT)
    training = DataLoader(samples[: args.samples], 16, shuffle=True)
    validation = DataLoader(samples[-256:], 64)

    checkpoint = AsyncCheckpoint(
        args.checkpoints, every=100, keep_last=2, keep_best=Best("val_loss")
    )
    trainer = L.Trainer(
        devices=args.devices,
        max_steps=args.steps,
        callbacks=[checkpoint],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(NextByte(), training, validation)
    trainer.validate(dataloaders=validation, ckpt_path="best")


if __name__ == "__main__":
    main()
