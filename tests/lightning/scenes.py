"""Jobs that each use one more of Lightning's features. A scene returns its module,
the ``Trainer``'s options and the arguments of ``fit``.
"""

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.lightning.jobs import (
    Augmented,
    StatefulStream,
    Stream,
    module_class,
    rows,
    shuffled,
)

Module = module_class()
SCENES = {}


class Estimating(Module):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class Shards(pl.LightningDataModule):
    shard = 0

    def train_dataloader(self):
        self.shard += 1
        return DataLoader(rows(6, seed=self.shard), 2)

    def val_dataloader(self):
        return DataLoader(rows(2), 2)

    def state_dict(self):
        return {"shard": self.shard}

    def load_state_dict(self, state):
        self.shard = state["shard"]


class Pruned(Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def configure_callbacks(self):
        layers = [(self.net.blocks[0].up, "weight")]
        return callbacks.ModelPruning(
            "l1_unstructured", layers, amount=0.2, **self.options
        )


class Manual(Module):
    """Steps each of its two optimizers after every so many batches."""

    def __init__(self, steps_at=(1, 2), samples=8, **which):
        super().__init__()
        self.automatic_optimization = False
        self.steps_at, self.samples, self.which = steps_at, samples, which

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizers = self.optimizers(**self.which)
        for optimizer, every in zip(optimizers, self.steps_at, strict=True):
            if (batch_idx + 1) % every == 0:
                optimizer.step()
                optimizer.zero_grad()

    def train_dataloader(self):
        return shuffled(self.samples)

    def configure_optimizers(self):
        first, *rest = self.parameters()
        return torch.optim.AdamW(rest), torch.optim.SGD([first], 0.1, 0.9)


def scene(function):
    SCENES[function.__name__] = function
    return function


def on(loader, validation=None, **options):
    validation = validation or DataLoader(rows(4, seed=2), 2)

    class OnLoader(Module):
        def train_dataloader(self):
            return loader

        def val_dataloader(self):
            return validation

    return OnLoader(), options, {}


@scene
def plain():
    return Module(), {}, {}


@scene
def accumulation_and_validation_within_epochs():
    return Module(), {"accumulate_grad_batches": 2, "val_check_interval": 2}, {}


@scene
def limits_in_steps_and_batches():
    options = {"max_epochs": -1, "max_steps": 8, "limit_train_batches": 3}
    return (
        Module(),
        options | {"val_check_interval": 4, "check_val_every_n_epoch": None},
        {},
    )


@scene
def generator_of_the_loader():
    return on(shuffled(generator=torch.Generator().manual_seed(torch.initial_seed())))


@scene
def persistent_workers():
    workers = {"num_workers": 1, "persistent_workers": True}
    validation = DataLoader(rows(4, seed=2), 2, **workers)
    return on(shuffled(6, **workers), validation, num_sanity_val_steps=0, max_epochs=2)


@scene
def stream():
    return on(DataLoader(Stream(), 2))


@scene
def stream_with_state_and_random_draws():
    return on(StatefulDataLoader(StatefulStream(), 2))


@scene
def stateful_loader():
    return on(StatefulDataLoader(Augmented(), 2, shuffle=True))


@scene
def endless_iterator():
    return on(iter(torch.stack(rows(40)).split(2)), limit_train_batches=3)


@scene
def iterable_that_goes_on_across_epochs():
    class Endless:
        at = 0

        def __len__(self):
            return 3

        def __iter__(self):
            while True:
                self.at += 1
                yield torch.stack(rows(2, seed=self.at))

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    return on(Endless())


@scene
def loaders_that_cycle():
    return on({"long": shuffled(), "short": shuffled(4)})


@scene
def stream_beside_a_loader_that_cycles():
    return on({"short": shuffled(4), "stream": DataLoader(Stream(), 2)})


@scene
def loader_that_runs_out_first():
    return on(CombinedLoader({"short": shuffled(4), "long": shuffled()}, "max_size"))


@scene
def loader_built_anew_at_random():
    class Reloading(Module):
        def train_dataloader(self):
            picks = torch.randperm(20)[: 4 + self.current_epoch]
            return DataLoader([rows(20)[pick] for pick in picks], 2, shuffle=True)

    return Reloading(), {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}, {}


@scene
def step_that_reads_its_own_batches():
    class Reading(Module):
        def training_step(self, dataloader_iter):
            batch, index, _ = next(dataloader_iter)
            return super().training_step(batch, index)

    return Reading(), {}, {}


@scene
def schedule_from_the_estimated_steps():
    class OneCycle(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(
                optimizer, 0.1, self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return OneCycle(), {}, {}


@scene
def plateau_on_metrics_gathered_over_the_epoch():
    class Plateau(Module):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()
            self.both = torchmetrics.MetricCollection(
                {
                    "p": torchmetrics.Precision("binary"),
                    "r": torchmetrics.Recall("binary"),
                }
            )
            self.seen = torchmetrics.CatMetric()
            self.running = torchmetrics.wrappers.Running(torchmetrics.SumMetric(), 3)

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.mean(loss.detach())
            self.seen(loss.detach())
            self.running.update(loss.detach())
            self.both(batch[:, 0] % 2, batch[:, 1] % 2)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            self.log_dict(self.both, on_step=False, on_epoch=True)
            self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
            return loss

        def on_train_epoch_end(self):
            super().on_train_epoch_end()
            self.note(self.seen.compute().tolist(), self.running.compute().item())

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
            return [optimizer], [
                {"scheduler": plateau(optimizer, "max", patience=0), "monitor": name}
                for name in ("train_loss", "mean")
            ] + [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    return Plateau(), {"check_val_every_n_epoch": 2}, {}


@scene
def state_in_every_hook():
    class Data(pl.LightningDataModule):
        served = 0

        def train_dataloader(self):
            return shuffled()

        def val_dataloader(self):
            return DataLoader(rows(2), 2)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.served += self.trainer.training
            return batch.roll(self.served, 1)

        def state_dict(self):
            return {"served": self.served}

        def load_state_dict(self, state):
            self.served = state["served"]

    class Counter(pl.Callback):
        validations = noise = 0

        def on_validation_end(self, trainer, module):
            self.validations += 1

        def on_train_batch_start(self, trainer, module, *_):
            self.noise += torch.rand(1).item()
            module.note(self.validations, self.noise)

        def state_dict(self):
            return {"validations": self.validations}

        def load_state_dict(self, state):
            self.validations = state["validations"]

        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["noise"] = self.noise, torch.rand(1)

        def on_load_checkpoint(self, trainer, module, checkpoint):
            self.noise = checkpoint["noise"][0]

    class Hooked(Module):
        def __init__(self, activation=nn.GELU, hf_token="secret"):
            super().__init__()
            self.save_hyperparameters()
            self.center = torch.zeros(3)

        def loss(self, batch):
            self.center = 0.9 * self.center + torch.rand(3)
            return super().loss(batch) * self.center.mean()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["center"] = self.center
            del checkpoint["state_dict"]["net.pos.weight"]

        def on_load_checkpoint(self, checkpoint):
            self.center = checkpoint.pop("center")

    return Hooked(), {"callbacks": [Counter()]}, {"datamodule": Data()}


@scene
def epoch_start_that_sets_what_nobody_saves():
    class Annealed(Module):
        def on_train_start(self):
            torch.rand(1)

        def on_train_epoch_start(self):
            self.scale = torch.rand(1) + self.current_epoch + self.global_step
            if self.current_epoch == 1:
                self.net.pos.requires_grad_(False)
                self.net.blocks.eval()

        def loss(self, batch):
            return (super().loss(batch) * self.scale).sum()

    accumulation = callbacks.GradientAccumulationScheduler({1: 2})
    return Annealed(), {"callbacks": [accumulation]}, {}


@scene
def epoch_start_that_changes_what_is_saved():
    class Decaying(Module):
        epochs = 0

        def on_train_epoch_start(self):
            self.epochs += 1
            self.net.pos.weight.data[2] *= 0.5
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

        def loss(self, batch):
            return super().loss(batch) * self.epochs

        def on_save_checkpoint(self, checkpoint):
            checkpoint["epochs"] = self.epochs

        def on_load_checkpoint(self, checkpoint):
            self.epochs = checkpoint["epochs"]

    return Decaying(), {}, {}


@scene
def epoch_cut_short_by_the_module():
    class Impatient(Module):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    return Impatient(), {}, {}


@scene
def loss_scale():
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    class Scaled(Module):
        def on_train_batch_end(self, *_):
            self.note(scaler.get_scale())

    return Scaled(), {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}, {}


@scene
def moving_average():
    return (
        Module(),
        {"callbacks": [callbacks.EMAWeightAveraging(decay=0.8, use_buffers=False)]},
        {},
    )


@scene
def moving_average_with_hooks_of_its_own():
    class Own(callbacks.EMAWeightAveraging):
        def on_save_checkpoint(self, *args):
            super().on_save_checkpoint(*args)

    return Module(), {"callbacks": [Own(decay=0.8, use_buffers=False)]}, {}


@scene
def stochastic_weight_averaging():
    class ByEpoch(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

        def train_dataloader(self):
            return shuffled(4)

    swa = callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=3)
    return ByEpoch(), {"callbacks": [swa], "max_epochs": 4}, {}


@scene
def backbone_unfrozen_on_the_way():
    class Finetuned(Module):
        def __init__(self):
            super().__init__()
            self.backbone = self.net.blocks

        def configure_optimizers(self):
            return torch.optim.AdamW(p for p in self.parameters() if p.requires_grad)

    return Finetuned(), {"callbacks": [callbacks.BackboneFinetuning(1)]}, {}


@scene
def early_stopping():
    stopping = callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)
    options = {"max_epochs": 9, "val_check_interval": 3}
    return Module(), options | {"callbacks": [stopping]}, {}


@scene
def plateau_on_metrics_that_are_seldom_logged():
    class Seldom(Module):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 0:
                self.mean(loss.detach())
                self.log("first", loss, on_step=False, on_epoch=True, batch_size=2)
                self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
            scheduler = plateau(optimizer, "max", patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "first"}]

    return Seldom(), {}, {}


@scene
def stream_that_ends_before_its_limit():
    return on(DataLoader(Stream(), 2), limit_train_batches=6)


@scene
def data_module_that_counts_its_loaders():
    return Module(), {"reload_dataloaders_every_n_epochs": 1}, {"datamodule": Shards()}


@scene
def counted_loaders_and_estimated_steps():
    return Estimating(), *data_module_that_counts_its_loaders()[1:]


def validation_with_a_generator(is_shared):
    generator = torch.Generator().manual_seed(torch.initial_seed())
    validation = DataLoader(rows(8), 2, shuffle=True, generator=generator)
    loader = shuffled(generator=generator if is_shared else None)
    return on(loader, validation, val_check_interval=2, limit_val_batches=2)


@scene
def generator_of_the_validation_loader():
    return validation_with_a_generator(is_shared=False)


@scene
def generator_of_both_loaders():
    return validation_with_a_generator(is_shared=True)


@scene
def weight_that_is_frozen_and_pruned():
    class Freezing(Pruned):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                self.net.blocks[0].up.requires_grad_(False)

    return Freezing(use_lottery_ticket_hypothesis=False), {}, {}


@scene
def random_subset_drawn_for_the_estimated_steps():
    class Subset(Module):
        def train_dataloader(self):
            return DataLoader([rows(20)[pick] for pick in torch.randperm(20)[:6]], 2)

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 9
            return super().configure_optimizers()

    return Subset(), {}, {}


def two_optimizers(steps_at, **which):
    return Manual(steps_at, **which), {}, {}


@scene
def two_optimizers_stepped_by_hand_at_their_own_pace():
    return two_optimizers((1, 2))


@scene
def callback_that_copies_the_weights_as_it_loads():
    class Teacher(pl.Callback):
        def on_train_start(self, trainer, module):
            self.seen = getattr(self, "seen", module.net.pos.weight).tolist()
            assert self.seen == module.net.pos.weight.tolist()

        def on_load_checkpoint(self, trainer, module, checkpoint):
            self.seen = module.net.pos.weight.clone()

    return Module(), {"callbacks": [Teacher()]}, {}


@scene
def pruning():
    return Pruned(apply_pruning=lambda epoch: epoch > 0), {}, {}
