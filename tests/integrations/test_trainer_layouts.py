"""The plain Trainer saves on two ranks, and the mixin goes on in another layout."""

import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from tests.integrations import trainers
from tests.integrations.trainers import make_trainer
from tests.runtime.helpers import logged
from tests.support.gathers import full_optimizer_state, full_weights
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.timeout(3000)

# An epoch is two updates of 12 samples and a short one. The save is inside the second.
SAMPLES, SAVED, LAST = 30, 4, 7
BATCHES = {1: (6, 2), 2: (2, 3), 3: (2, 2)}  # by ranks, the batch and the accumulation
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
GROUPED = {"train_sampling_strategy": "group_by_length", "save_strategy": "no"}
BEST = {
    "eval_strategy": "steps",
    "eval_steps": SAVED,
    "metric_for_best_model": "score",
    "scores": (0, 5, 0),
}
# Trainer's full state dict of FSDP1 crashes on a CPU.
WRITERS = ("ddp", "fsdp1_sharded", "fsdp2", "fsdp2_sharded", "zero1", "zero2", "zero3")
ADAPTERS = ("ddp+lora", "fsdp2+lora", "fsdp2_sharded+lora", "zero3+lora")
SHORT = [
    ("zero3", "fsdp2", 3),
    ("ddp", "zero2", 3),
    ("fsdp2_sharded", "fsdp1_sharded", 3),  # Trainer would lose the moments.
    ("zero3", "zero3", 1),
    ("ddp", "ddp", 1),
    ("zero3+lora", "ddp+lora", 1),
]
WIDE = [
    *itertools.product(WRITERS, (*WRITERS, "fsdp1"), (1, 2, 3)),
    *itertools.product(ADAPTERS, ADAPTERS, (1, 3)),
]


class Recorder(TrainerCallback):
    """Notes each update's samples, and the whole state around the save's next one."""

    def __init__(self, trainer):
        self.samples, self.states, self._trainer = {}, {}, trainer
        trainer.add_callback(self)
        trainer.model.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, model, args, kwargs):
        if model.training:
            step = self._trainer.state.global_step
            self.samples.setdefault(step, []).extend(kwargs["labels"].tolist())

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step in (SAVED, SAVED + 1):
            self.states[state.global_step] = self.weights() | full_optimizer_state(
                self._trainer.accelerator,
                self._trainer.model_wrapped,
                self._trainer.optimizer,
            )

    def weights(self):
        return full_weights(self._trainer.accelerator, self._trainer.model_wrapped)


def train(name, output_dir, resume=None, **more):
    strategy, _, lora = name.partition("+")
    batch, accumulation = BATCHES[dist.get_world_size()]
    make_model = partial(trainers.lora, 0.0) if lora else trainers.gpt2
    trainer = make_trainer(
        output_dir,
        strategy=strategy,
        make_model=partial(make_model, **NO_DROPOUT),
        init_seed=int(bool(resume and not lora)),  # An adapter needs the same base.
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        weight_decay=0.1,
        max_grad_norm=0.0,
        save_steps=SAVED,
        given={"train_dataset": trainers.samples(SAMPLES)},
        data_seed=5,
        **{"max_steps": LAST} | more,
    )
    recorder = Recorder(trainer)
    with logged("WARNING") as warnings:
        trainer.train(resume_from_checkpoint=resume)
    log = trainer.state.log_history
    return {
        "samples": recorder.samples,
        "states": recorder.states,
        "weights": recorder.weights(),
        "rates": [entry["learning_rate"] for entry in log if "loss" in entry],
        "warnings": warnings,
    }


def write(folder, names):
    return {name: train(name, folder / name, plain=True, **BEST) for name in names}


def shuffle_by_length(folder, source):
    """Return the samples of the first whole epoch after the resume."""
    which, last = folder / source / f"checkpoint-{SAVED}", 9
    result = train("ddp", folder / "grouped", which, max_steps=last, **GROUPED)
    return [row for step in range(6, last) for row in result["samples"][step]]


def load_the_best(folder, source):
    """The old run's best checkpoint stays the best, and is loaded at the end."""
    which = folder / source / f"checkpoint-{SAVED}"
    return train("fsdp2", folder / "best", which, load_best_model_at_end=True, **BEST)[
        "weights"
    ]


def resume(folder, cases):
    results = {
        case: train(
            case[1],
            folder / "-".join(map(str, case)),
            Path(folder, case[0], f"checkpoint-{SAVED}"),
            save_strategy="no",
        )
        for case in cases
    }
    if dist.get_world_size() == 3:
        results["best"] = load_the_best(folder, "zero3")
        results["grouped"] = [shuffle_by_length(folder, n) for n in ("ddp", "zero3")]
    return results


def samples_at(ranks, step):
    return sorted(row for rank in ranks for row in rank["samples"][step])


def check(plain, resumed, count):
    """Both have one result for each rank."""
    assert min(resumed[0]["samples"]) == SAVED
    for step in (SAVED, SAVED + 2):  # Between them, the short one is padded otherwise.
        assert samples_at(resumed, step) == samples_at(plain, step)
    for rank in resumed:
        ours, theirs = rank["states"], plain[0]["states"]
        torch.testing.assert_close(ours[SAVED], theirs[SAVED], rtol=0, atol=0)
        # Adam blows up the rounding noise in a gradient that should be zero.
        after = [
            {name: value for name, value in each.items() if "c_attn.bias" not in name}
            for each in (ours[SAVED + 1], theirs[SAVED + 1])
        ]
        torch.testing.assert_close(*after, rtol=1e-3, atol=1e-5)
        assert rank["rates"] == plain[0]["rates"]
    warnings = [text for rank in resumed for text in rank["warnings"]]
    assert [text[:30] for text in warnings if "no checksum" not in text] == (
        [] if count == 2 else ["The RNG state of the 2 saved r"]
    )


def run_all(folder, cases):
    written = run_ranks(
        2, write, folder, sorted({case[0] for case in cases}), timeout=1400
    )
    results = {}
    for count in sorted({case[2] for case in cases}):
        chosen = [case for case in cases if case[2] == count]
        ranks = run_ranks(count, resume, folder, chosen, timeout=1400)
        results[count] = ranks
        for case in chosen:
            plain = [rank[case[0]] for rank in written]
            results[case] = plain, [rank[case] for rank in ranks], count
    return results


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("short"), SHORT)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("wide"), WIDE)


@pytest.mark.parametrize("case", SHORT, ids=str)
def test_a_job_goes_on_in_another_layout(short, case):
    check(*short[case])


def test_the_old_layouts_best_model_is_loaded_at_the_end(short):
    at_save = short[SHORT[0]][0][0]["states"][SAVED]
    for rank in short[3]:
        expected = {name: at_save[name] for name in rank["best"]}
        torch.testing.assert_close(rank["best"], expected, rtol=0, atol=0)


def test_new_ranks_agree_on_a_shuffle_that_each_draws_itself(short):
    for shares in zip(*(rank["grouped"] for rank in short[3]), strict=True):
        assert len({tuple(row) for share in shares for row in share}) == SAMPLES


@pytest.mark.long
@pytest.mark.parametrize("case", WIDE, ids=str)
def test_every_strategy_goes_on_under_every_other(wide, case):
    check(*wide[case])
