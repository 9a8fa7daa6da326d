"""Builds tiny ``Trainer`` jobs that really shard on CPU, and tells how they ended."""

import gc
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import torch
import transformers
from accelerate import Accelerator, DistributedType, PartialState
from torch.utils.data import IterableDataset
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from asyncckpt.integrations.transformers import (
    AsyncCheckpointMixin,
    AsyncCheckpointTrainer,
)
from tests.support.accelerators import forget_accelerate
from tests.support.gathers import assert_sharded, full_weights
from tests.support.versions import is_older

VOCAB = 31
# On two ranks an epoch is 7 batches: three updates of two, and one of a single batch.
SAMPLES = 28


def samples(count=SAMPLES, seed=1):
    tokens = torch.randint(
        3, VOCAB, (count, 6), generator=torch.Generator().manual_seed(seed)
    )
    return [{"input_ids": row, "labels": row} for row in tokens]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples())


def noisy_collator(rows):
    """Draws from the global generators, as a collator for masked modelling does."""
    batch = transformers.default_data_collator(rows)
    masked = torch.rand(batch["input_ids"].shape) < 0.1 + random.random() / 4
    return {**batch, "input_ids": batch["input_ids"].masked_fill(masked, 0)}


def gpt2(**more):
    config = GPT2Config(
        vocab_size=VOCAB,
        n_positions=8,
        n_embd=6,
        n_layer=1,
        n_head=1,
        bos_token_id=1,
        eos_token_id=1,
        **more,
    )
    return GPT2LMHeadModel(config)


def lora(dropout=0.1, **more):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=3, lora_dropout=dropout, fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    return get_peft_model(gpt2(**more), config)


class Stopped(Exception):
    pass


class StopAt(TrainerCallback):
    """Ends the job by an exception, as it begins the update after ``step``."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise Stopped


class Steps(TrainerCallback):
    """Notes the updates that this process made, and those that it saved."""

    def __init__(self):
        self.trained, self.saved = [], []

    def on_step_end(self, args, state, control, **kwargs):
        self.trained.append(state.global_step)

    def on_save(self, args, state, control, **kwargs):
        self.saved.append(state.global_step)


def scripted(*scores):
    """``compute_metrics`` that gives the n-th score at update 2n."""

    def bind(trainer):
        return lambda _: {"score": scores[trainer.state.global_step // 2 - 1]}

    return bind


def make_trainer(
    folder,
    *,
    plain=False,
    strategy="ddp",
    init_seed=0,
    make_model=gpt2,
    trainer_class=Trainer,
    arguments_class=TrainingArguments,
    scores=None,
    callbacks=(),
    given=None,
    checkpoint_path=None,
    checkpoint_options=None,
    **arguments,
):
    """``arguments`` go to the training arguments, and ``given`` to the trainer."""
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "learning_rate": 1e-2,
        "warmup_steps": 2,
        "save_steps": 2,
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = arguments_class(str(folder), **defaults | _switch(strategy) | arguments)
    torch.manual_seed(init_seed)
    gc.freeze()  # or each train() spends most of its time collecting imports
    given = {"train_dataset": samples(), "eval_dataset": samples(4, 2), **(given or {})}
    if not plain:
        given["checkpoint_path"] = checkpoint_path
        given["checkpoint_options"] = checkpoint_options
        trainer_class = (
            AsyncCheckpointTrainer
            if trainer_class is Trainer
            else type("Async", (AsyncCheckpointMixin, trainer_class), {})
        )
    with mock.patch("transformers.trainer.Accelerator", _accelerator):
        trainer = trainer_class(
            model=make_model(), args=args, callbacks=[Steps(), *callbacks], **given
        )
    trainer.remove_callback(transformers.PrinterCallback)
    if scores:
        trainer.compute_metrics = scripted(*scores)(trainer)
    return trainer


def steps_of(trainer):
    return next(c for c in trainer.callback_handler.callbacks if isinstance(c, Steps))


def outcome(trainer, strategy="ddp"):
    """What must be equal between two runs. This is a collective."""
    accelerator, state = trainer.accelerator, trainer.state
    if strategy != "ddp":
        assert_sharded(strategy, accelerator, trainer.model_wrapped, trainer.optimizer)
    weights = full_weights(accelerator, trainer.model_wrapped)
    varying = ("runtime", "per_second", "train_loss", "preparation_time", "num_tokens")
    if strategy == "zero3":  # Trainer counts the weights that happen to be gathered
        varying += ("total_flos",)
    if strategy == "fsdp2" and accelerator.process_index and is_older("torch", "2.10"):
        varying += ("grad_norm",)  # Each rank logs its own part, and resumes rank 0's.
    return {
        "weights": {name: value.numpy().tobytes() for name, value in weights.items()},
        "log": [
            {key: value for key, value in entry.items() if not key.endswith(varying)}
            for entry in state.log_history
        ],
        "step": state.global_step,
        "best": (state.best_global_step, state.best_metric),
    }


def _switch(strategy):
    """The arguments for ``strategy``, and the state in which they work on a CPU."""
    forget_accelerate()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    for name in ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"):
        os.environ.pop(name, None)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    if strategy == "ddp":
        return {"use_cpu": True}
    if strategy.startswith("fsdp"):
        config = {"version": int(strategy[4]), "sync_module_states": False}
        if strategy.endswith("sharded"):
            config["state_dict_type"] = "SHARDED_STATE_DICT"
        return {"use_cpu": True, "fsdp": True, "fsdp_config": config}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED
    return {
        "accelerator_config": {"use_configured_state": True},
        "deepspeed": zero_config(int(strategy[-1])),
    }


def zero_config(stage, **more):
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,  # the default allocates gigabytes
            "allgather_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 10,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        **more,
    }


def _accelerator(**kwargs):
    """Make the switch to FSDP that accelerate makes only for other devices."""
    accelerator = Accelerator(**kwargs)
    if plugin := kwargs.get("fsdp_plugin"):
        state = accelerator.state
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = plugin
    return accelerator


def remove_step_folders(folder):
    for path in folder.glob("checkpoint-*"):
        shutil.rmtree(path)


def folders_in(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir())
