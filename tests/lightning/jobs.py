"""Small Lightning jobs that write down all that they do."""

import importlib
import logging
import warnings
from functools import cache

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.runtime.helpers import logged
from tests.support.tiny import CONTEXT, VOCAB, TinyLM

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Killed(Exception):
    pass


def rows(count, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randint(VOCAB, (count, CONTEXT + 1), generator=generator))


class Augmented(Dataset):
    """Draws from the global generator for each sample."""

    def __init__(self, count=10):
        self.rows = rows(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return (self.rows[index] + torch.randint(2, (CONTEXT + 1,))) % VOCAB


class Stream(IterableDataset):
    """Has no length, so Lightning reads one batch ahead."""

    def __iter__(self):
        return iter(rows(7))


class StatefulStream(IterableDataset):
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            yield (rows(7)[self.at - 1] + torch.randint(2, (CONTEXT + 1,))) % VOCAB
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def shuffled(count=10, batch_size=2, **options):
    return DataLoader(Augmented(count), batch_size, shuffle=True, **options)


@cache
def module_class(package=PACKAGES[0]):
    pl = importlib.import_module(package)

    class Module(pl.LightningModule):
        def __init__(self, dropout=0.1):
            super().__init__()
            self.net = TinyLM(dropout, depth=1)
            self.trace = []

        def note(self, *what):
            self.trace.append((self.global_step, self.current_epoch, *what))

        def loss(self, batch):
            batches = batch.values() if isinstance(batch, dict) else [batch]
            return sum(self.net(each) for each in batches if each is not None)

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            self.note("train", batch_idx, loss.item(), rate)
            self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=2)
            return loss

        def validation_step(self, batch):
            loss = self.net(batch)
            if not self.trainer.sanity_checking:
                self.note("validate", loss.item())
            self.log("val_loss", loss, batch_size=2, sync_dist=True)

        def on_train_epoch_end(self):
            metrics = self.trainer.callback_metrics
            self.note("epoch", {name: value.item() for name, value in metrics.items()})

        def train_dataloader(self):
            return shuffled()

        def val_dataloader(self):
            return DataLoader(rows(4, seed=2), 2)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Module


def make_trainer(package=PACKAGES[0], **options):
    warnings.filterwarnings("ignore", module=r".*lightning.*")
    for name in ("lightning", "lightning_fabric", *PACKAGES):
        logging.getLogger(name).setLevel(logging.ERROR)
    pl = importlib.import_module(package)
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 3,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(
            isinstance(each, pl.callbacks.Checkpoint)
            for each in options.get("callbacks", ())
        ),
    }
    return pl.Trainer(**defaults | options)


def kill_at(step, package=PACKAGES[0]):
    """A callback that ends the job with an error once it is past ``step``."""

    class Kill(importlib.import_module(package).Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step > step:
                raise Killed

    return Kill()


def weights(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


def our_warnings():
    return logged(logging.WARNING)
