"""What the callback saves and keeps, and which checkpoint a call starts from."""

import copy
import pickle
import threading

import pytest
import torch
from lightning.pytorch import LightningDataModule, callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from asyncckpt import (
    AsyncCheckpointer,
    Best,
    LocalTier,
    MismatchError,
    UnsupportedStateError,
    UsageError,
    list_checkpoints,
    open_checkpoint,
)
from asyncckpt.integrations.lightning import AsyncCheckpoint
from tests.lightning.jobs import (
    Killed,
    kill_at,
    make_trainer,
    module_class,
    our_warnings,
    shuffled,
    weights,
)
from tests.lightning.scenes import Manual, Shards, two_optimizers
from tests.runtime.helpers import logged
from tests.runtime.loop import quick_to_notice
from tests.support.proxy import FaultyProxy, Status

Module = module_class()


def fit(
    path, module=Module, *, seed=0, ckpt_path=None, others=(), trainer=None, **ours
):
    torch.manual_seed(seed)
    module = module()
    given = [*others, AsyncCheckpoint(path, **ours)] if path else list(others)
    make_trainer(callbacks=given, **trainer or {}).fit(module, ckpt_path=ckpt_path)
    return module


def steps(path, **options):
    return [each.step for each in list_checkpoints(path, **options)]


@pytest.fixture(scope="module")
def whole():
    return fit(None)


def scripted(losses):
    class Scripted(Module):
        def validation_step(self, batch):
            self.log("val_loss", losses.get(self.global_step, 9.0), batch_size=2)

        def on_validation_end(self):
            self.trace.append({self.global_step: weights(self)})

        def test_step(self, batch):
            self.tested = weights(self)

        def test_dataloader(self):
            return self.val_dataloader()

    return Scripted


def test_without_every_each_epoch_is_saved_and_lightning_saves_nothing(tmp_path):
    fit(tmp_path / "run", trainer={"default_root_dir": tmp_path})
    assert steps(tmp_path / "run") == [5, 10, 15]
    assert not list(tmp_path.rglob("*.ckpt"))


def test_retention_and_the_last_step(tmp_path):
    fit(tmp_path, every=2, keep_last=2, keep_every=6)
    assert steps(tmp_path) == [6, 12, 14, 15]


def test_a_killed_job_resumes_by_itself_from_a_bucket(moto, whole):
    url, options = moto.fresh_url(), {"every": 3, "storage_options": moto.options}
    with pytest.raises(Killed):
        fit(url, others=[kill_at(7)], **options)
    resumed = fit(url, seed=1, **options)
    assert (resumed.trace[0][0], weights(resumed)) == (6, weights(whole))


@pytest.mark.parametrize("stop", [3, 5])
@pytest.mark.parametrize("how", ["max_steps", "should_stop"])
def test_a_stopped_job_goes_on_as_if_it_had_not_stopped(tmp_path, whole, how, stop):
    class Stop(callbacks.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == stop

    stopping = (
        {"trainer": {"max_steps": stop}} if how == "max_steps" else {"others": [Stop()]}
    )
    fit(tmp_path, every=100, **stopping)
    assert steps(tmp_path) == [stop]
    resumed = fit(tmp_path, seed=1, every=100)
    assert resumed.trace == whole.trace[-len(resumed.trace) :]
    assert resumed.trace[0][0] == stop


def test_a_stop_that_waits_for_min_steps_is_not_forgotten(tmp_path):
    class Stop(callbacks.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.global_step == 2

    options = {"every": 1, "trainer": {"min_steps": 7}}
    with pytest.raises(Killed):
        fit(tmp_path, others=[Stop(), kill_at(4)], **options)
    assert fit(tmp_path, others=[Stop()], **options).trainer.global_step == 7


def test_the_best_is_saved_when_it_is_validated_and_only_then_ranked(tmp_path):
    module = scripted({2: 0.5, 4: 0.2, 7: 0.3, 9: 0.1, 12: 0.4})
    options = {"every": 5, "keep_last": 1, "keep_best": Best("val_loss", count=2)}
    options["trainer"] = {"val_check_interval": 2}
    with pytest.raises(Killed):
        fit(tmp_path, module, others=[kill_at(11)], **options)
    commits = []
    resumed = fit(tmp_path, module, on_commit=commits.append, **options)
    assert [each.step for each in commits] == [15]
    kept = {
        each.step: each.metadata.get("val_loss") for each in list_checkpoints(tmp_path)
    }
    assert kept == {4: pytest.approx(0.2), 9: pytest.approx(0.1), 15: None}
    assert open_checkpoint(tmp_path, "best").step == 9

    resumed.trainer.test(ckpt_path="best", verbose=False)
    validated = fit(None, module, trainer=options["trainer"]).trace
    assert {9: resumed.tested} in validated
    assert (
        AsyncCheckpoint(tmp_path).best_model_path == open_checkpoint(tmp_path, 9).path
    )


def test_a_best_inside_an_accumulation_is_followed_by_an_exact_save(tmp_path):
    trainer = {"accumulate_grad_batches": 2, "val_check_interval": 3, "max_epochs": 1}
    options = {"every": 100, "keep_best": Best("val_loss"), "keep_last": 9}
    fit(tmp_path / "a", scripted({1: 0.1}), trainer=trainer, **options)
    assert steps(tmp_path / "a") == [1, 2, 3]
    for checkpoint in list_checkpoints(tmp_path / "a")[:2]:
        with our_warnings() as warned:
            fit(
                tmp_path / str(checkpoint.step),
                ckpt_path=checkpoint.path,
                trainer=trainer,
            )
        assert ("middle of gradient accumulation" in "".join(warned)) == (
            checkpoint.step == 1
        )


def test_a_metric_that_is_never_logged_is_named(tmp_path):
    with our_warnings() as warned:
        fit(tmp_path, keep_best=Best("val/loss"))
    assert sum("'val/loss'" in each and "val_loss" in each for each in warned) == 1


def test_evaluation_takes_the_average_that_validation_saw(tmp_path):
    average = callbacks.EMAWeightAveraging(decay=0.8, use_buffers=False)
    trained = fit(tmp_path, scripted({}), others=[average])
    fresh = scripted({})()
    make_trainer(callbacks=[AsyncCheckpoint(tmp_path)]).test(
        fresh, ckpt_path=tmp_path, verbose=False
    )
    assert fresh.tested == weights(trained)


def test_a_relaunch_does_not_go_back_to_its_ckpt_path(tmp_path):
    fit(tmp_path / "old", trainer={"max_epochs": 1})
    fit(tmp_path / "new", ckpt_path=tmp_path / "old", trainer={"max_epochs": 2})
    with our_warnings() as warned:
        relaunched = fit(tmp_path / "new", ckpt_path=tmp_path / "old")
    assert relaunched.trace[0][0] == 10
    assert "a new path" in warned[0]


def test_a_checkpoint_of_the_run_itself_rolls_it_back(tmp_path):
    fit(tmp_path)
    assert fit(tmp_path, ckpt_path=open_checkpoint(tmp_path, 5).path).trace[0][0] == 5


def test_hooks_get_the_older_state_if_the_newest_weights_are_damaged(tmp_path):
    class Counting(Module):
        count = 0

        def loss(self, batch):
            self.count += 1
            return super().loss(batch) * self.count

        def on_save_checkpoint(self, checkpoint):
            checkpoint["count"] = self.count

        def on_load_checkpoint(self, checkpoint):
            self.count = checkpoint["count"]

        def __init__(self):
            super().__init__()
            self.register_buffer("large", torch.full((1 << 21,), 3.0))

    whole = fit(tmp_path, Counting)
    files = (tmp_path / open_checkpoint(tmp_path).path).glob("*.safetensors")
    with max(files, key=lambda file: file.stat().st_size).open("r+b") as file:
        file.seek(4 << 20)
        file.write(b"damage")
    resumed = fit(tmp_path, Counting, seed=1)
    assert resumed.trace == whole.trace[-len(resumed.trace) :]
    assert resumed.trace[0][0] == 10


def test_the_local_tier_serves_a_later_step(tmp_path, whole):
    options = {"every": 100, "local": LocalTier(tmp_path / "tier", every=1, replicas=0)}
    with pytest.raises(Killed):
        fit(tmp_path / "run", others=[kill_at(7)], **options)
    assert steps(tmp_path / "run") == [1]
    resumed = fit(tmp_path / "run", seed=1, **options)
    assert (resumed.trace[0][0], weights(resumed)) == (7, weights(whole))
    assert steps(tmp_path / "run")[-1] == 15


def test_overlap_with_an_average_that_swaps_the_weights(tmp_path):
    def average():
        return callbacks.EMAWeightAveraging(decay=0.8, use_buffers=False)

    with pytest.raises(Killed):
        fit(tmp_path, others=[average(), kill_at(5)], every=1, overlap=True)
    resumed = fit(tmp_path, others=[average()], seed=1, every=1, overlap=True)
    assert weights(resumed) == weights(fit(None, others=[average()]))


def test_a_load_hook_may_resize_the_model_and_read_the_saved_weights(tmp_path):
    class Growing(Module):
        def __init__(self, size=1):
            super().__init__()
            self.extra = torch.nn.Parameter(torch.rand(size))

        def on_load_checkpoint(self, checkpoint):
            self.read = checkpoint["state_dict"]["extra"]
            self.extra = torch.nn.Parameter(torch.empty_like(self.read))
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 1.0

    first = fit(tmp_path, lambda: Growing(3), trainer={"max_epochs": 1})
    with our_warnings() as warned:
        resumed = fit(tmp_path, Growing, seed=1)
    assert resumed.read.tolist() == resumed.extra.tolist() == first.extra.tolist()
    assert ["optimizer_states" in each for each in warned] == [True]


def test_hyperparameters_are_kept_without_credentials_or_classes(tmp_path):
    class Configured(Module):
        def __init__(
            self,
            rate=0.1,
            hf_token="hunter2",
            kind=torch.nn.GELU,
            sources=("https://me:hunter2@host/x", {"api_key": "hunter2"}),
        ):
            super().__init__()
            self.save_hyperparameters()

    fit(tmp_path, Configured, trainer={"max_epochs": 1})
    saved = open_checkpoint(tmp_path).read_state("lightning")["checkpoint"]
    assert saved["hyper_parameters"] == {"rate": 0.1, "sources": ("https://host/x", {})}


def test_state_that_needs_pickle_is_refused_by_name(tmp_path):
    class Odd(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["lock"] = threading.Lock()

    with pytest.raises(UnsupportedStateError, match=r"\['lock'\].*register_codec"):
        fit(tmp_path, Odd)


def test_another_programs_run_is_refused(tmp_path):
    with AsyncCheckpointer({"model": Module()}, tmp_path) as checkpointer:
        checkpointer.save(1)
    with pytest.raises(MismatchError, match="not saved by AsyncCheckpoint"):
        fit(tmp_path)


def test_wrong_options_are_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match=r"no option monitor.*keep_best"):
        AsyncCheckpoint(tmp_path, monitor="val_loss")
    with pytest.raises(UsageError, match="keep_last"):
        AsyncCheckpoint(tmp_path, keep_last=0)
    with pytest.raises(UsageError, match="one AsyncCheckpoint"):
        fit(tmp_path, others=[AsyncCheckpoint(tmp_path / "other")])


def test_trial_runs_neither_save_nor_resume(tmp_path):
    fit(tmp_path / "run", trainer={"max_steps": 1})
    assert fit(tmp_path / "run", trainer={"fast_dev_run": 2}).trace[0][0] == 0
    fit(tmp_path / "run", trainer={"fast_dev_run": 2}, ckpt_path=tmp_path / "run")
    module = Module()
    module.lr = 0.1
    trainer = make_trainer(
        callbacks=[AsyncCheckpoint(tmp_path / "run", every=1)],
        default_root_dir=tmp_path,
    )
    Tuner(trainer).lr_find(module, num_training=4, update_attr=False)
    assert steps(tmp_path / "run") == [1]


def test_a_search_inside_fit_gets_batches_and_is_not_saved(tmp_path):
    finder = callbacks.LearningRateFinder(num_training_steps=4, update_attr=False)
    trainer = {"default_root_dir": tmp_path}
    module = fit(tmp_path / "run", others=[finder], every=5, trainer=trainer)
    plain = fit(
        None,
        others=[callbacks.LearningRateFinder(num_training_steps=4, update_attr=False)],
        trainer=trainer,
    )
    assert [each[:3] for each in module.trace] == [each[:3] for each in plain.trace]
    assert steps(tmp_path / "run") == [5, 10, 15]


def test_another_batch_size_goes_on_from_the_same_sample(tmp_path):
    def sized(size):
        class Sized(Module):
            def train_dataloader(self):
                return shuffled(12, size)

            def training_step(self, batch, batch_idx):
                self.trace.append((self.current_epoch, batch_idx, len(batch)))
                return self.loss(batch)

        return Sized

    fit(tmp_path, sized(2), trainer={"max_steps": 4})
    trace = fit(tmp_path, sized(1), trainer={"max_epochs": 1}).trace
    assert trace[:4] == [(0, index, 1) for index in range(8, 12)]
    assert trace[4][2] == "validate"


def test_loggers_get_the_cost_of_saving(tmp_path):
    trainer = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 5}
    fit(tmp_path / "run", every=1, trainer=trainer)
    assert "checkpoint/stall_seconds" in next(tmp_path.rglob("metrics.csv")).read_text()


def test_the_trainer_is_left_as_it_was(tmp_path):
    trainer = fit(tmp_path).trainer
    for obj in (trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop):
        assert not [name for name in vars(obj) if callable(getattr(type(obj), name, 0))]
    callback = copy.deepcopy(trainer.checkpoint_callback)
    assert callback.best_model_path == open_checkpoint(tmp_path).path


def test_a_run_that_starts_from_another_finds_its_own_best(tmp_path):
    best = {"keep_best": Best("val_loss"), "every": 100}
    fit(tmp_path / "a", scripted({5: 0.1}), trainer={"max_epochs": 1}, **best)
    fit(tmp_path / "b", scripted({10: 0.5}), ckpt_path=tmp_path / "a", **best)
    assert open_checkpoint(tmp_path / "b", "best").step == 10


def test_what_an_earlier_fit_froze_stays_frozen(tmp_path):
    class Freezing(Module):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                self.net.pos.requires_grad_(False)

    module = fit(tmp_path, Freezing, trainer={"max_epochs": 1})
    fit(tmp_path, lambda: module, trainer={"max_epochs": 2})
    assert not fit(tmp_path, Freezing).net.pos.weight.requires_grad


def test_epochs_are_saved_if_the_step_never_moves(tmp_path):
    module, _, _ = two_optimizers((1, 1), use_pl_optimizer=False)
    with our_warnings() as warned:
        fit(tmp_path, lambda: module, every=2)
    assert [each.metadata["epoch"] for each in list_checkpoints(tmp_path)][-2:] == [
        2,
        3,
    ]
    assert sum("global_step is still 0" in each for each in warned) == 1


def test_evaluation_gets_the_weights_that_lightning_would(tmp_path):
    class Swap(callbacks.Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            module.net.pos.weight.data += 1

    class Edited(scripted({})):
        def on_save_checkpoint(self, checkpoint):
            saved = checkpoint["state_dict"].items()
            checkpoint["state_dict"] = {k[4:]: v.detach() for k, v in saved}

        def on_load_checkpoint(self, checkpoint):
            saved = checkpoint["state_dict"]
            del saved["blocks.0.up.bias"]
            saved["blocks.0.gate"] = 2 * saved["blocks.0.gate"]
            checkpoint["state_dict"] = {f"net.{k}": v for k, v in saved.items()}

    trained = fit(tmp_path / "run", Edited, trainer={"max_epochs": 1})
    trained.trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert not [n for n in open_checkpoint(tmp_path / "run").names() if "/others/" in n]
    tested = []
    for name in ("own.ckpt", "run"):
        torch.manual_seed(1)
        module = Edited()
        module.strict_loading = False
        trainer = make_trainer(callbacks=[Swap(), AsyncCheckpoint(tmp_path / "run")])
        trainer.test(module, ckpt_path=tmp_path / name, verbose=False)
        tested.append(module.tested)
    assert tested[0] == tested[1] != weights(trained)

    with our_warnings() as warned:
        fit(tmp_path / "run", Edited, trainer={"max_epochs": 2})
    assert ["['state_dict']" in each for each in warned] == [True]


class Picklable(Module):
    pass


class Collating(LightningDataModule):
    """A spawned worker gets a copy of it, and so of its Trainer."""

    def train_dataloader(self):
        return shuffled()

    def val_dataloader(self):
        return shuffled()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        loop = pickle.loads(pickle.dumps(self)).trainer.fit_loop
        assert loop.on_advance_end.__self__ is loop
        return batch


def test_a_worker_can_be_given_a_copy_of_the_trainer(tmp_path):
    for steps_in_all in (1, 2):
        trainer = make_trainer(
            callbacks=[AsyncCheckpoint(tmp_path)], max_steps=steps_in_all
        )
        trainer.fit(Picklable(), datamodule=Collating())
    assert steps(tmp_path) == [1, 2]


def outage(proxy, until):
    class Outage(callbacks.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 6:
                trainer.checkpoint_callback.checkpointer.wait()
                proxy.inject(Status(503), times=None)
            if trainer.global_step == until:
                proxy.heal()
                trainer.checkpoint_callback.checkpointer.wait()

    return Outage()


def test_a_best_that_an_outage_cost_does_not_keep_the_next_from_being_saved(minio):
    url, module = minio.fresh_url(), scripted({5: 0.5, 10: 0.1, 15: 0.3})
    options = {"every": 12, "keep_best": Best("val_loss"), "max_outage": 3600}
    with FaultyProxy(minio) as proxy, quick_to_notice(), our_warnings() as warned:
        given = {"others": [outage(proxy, until=13)], "trainer": {"max_epochs": 4}}
        fit(url, module, storage_options=proxy.options, **given, **options)
    assert steps(url, storage_options=minio.options) == [15, 20]
    assert "Step 10 was among the best by val_loss, but its save was lost." in warned


def test_predict_takes_a_checkpoint_too(tmp_path):
    class Predicting(Module):
        def predict_step(self, batch):
            return weights(self)

    trained = fit(tmp_path, trainer={"max_steps": 2})
    trainer = make_trainer(callbacks=[AsyncCheckpoint(tmp_path)])
    found = trainer.predict(Predicting(), shuffled(2), ckpt_path="best")
    assert found == [weights(trained)]


def test_an_optimizer_that_rests_does_not_stop_all_saves(tmp_path):
    class Resting(Manual):
        """The second optimizer has not begun. Its gradients are never used."""

        def __init__(self):
            super().__init__(samples=80)

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers()[0].step()

    with pytest.raises(Killed):
        fit(tmp_path, Resting, others=[kill_at(38)], every=4)
    assert steps(tmp_path) == [32, 36]


def test_a_lost_best_is_not_recorded_in_the_next_checkpoint(minio):
    url, module = minio.fresh_url(), scripted({5: 0.5, 10: 0.1, 15: 0.3})
    options = {"every": 6, "keep_best": Best("val_loss"), "max_outage": 3600}
    options |= {"keep_last": 1, "trainer": {"max_epochs": 4}}
    with FaultyProxy(minio) as proxy, quick_to_notice():
        others = [outage(proxy, until=12), kill_at(13)]
        with pytest.raises(Killed):
            fit(url, module, storage_options=proxy.options, others=others, **options)
    assert steps(url, storage_options=minio.options) in ([5, 12], [5, 13])
    fit(url, module, storage_options=minio.options, **options)
    assert open_checkpoint(url, "best", storage_options=minio.options).step == 15


def test_a_data_modules_state_may_need_its_loader(tmp_path):
    class Sized(Shards):
        def train_dataloader(self):
            self.loader = super().train_dataloader()
            return self.loader

        def state_dict(self):
            return super().state_dict() | {"samples": len(self.loader.dataset)}

    def launch(*others):
        trainer = make_trainer(
            callbacks=[*others, AsyncCheckpoint(tmp_path, every=1)],
            reload_dataloaders_every_n_epochs=1,
        )
        trainer.fit(Module(), datamodule=Sized())
        return trainer.datamodule.shard

    with pytest.raises(Killed):
        launch(kill_at(4))
    assert launch() == 3


def test_a_resume_logs_one_load(tmp_path, caplog):
    caplog.set_level("INFO", "asyncckpt")
    fit(tmp_path, trainer={"max_epochs": 1})
    with logged() as lines:
        fit(tmp_path, trainer={"max_epochs": 2})
    assert sum("Loaded step" in each for each in lines) == 1
