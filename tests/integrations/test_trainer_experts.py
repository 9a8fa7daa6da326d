"""``Trainer`` with a mixture of experts that ``from_pretrained`` has sharded."""

import contextlib
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import Trainer, TrainerCallback

from asyncckpt import UsageError, list_checkpoints
from tests.data.jobs import warnings_logged
from tests.integrations import trainers
from tests.integrations.trainers import StopAt, Stopped, make_trainer, noisy_collator
from tests.support import moe
from tests.support.ranks import run_ranks
from tests.support.versions import trains_experts

pytestmark = [pytest.mark.timeout(900), trains_experts]

# An epoch has 3 updates of 8 samples. The jobs stop inside the second.
GLOBAL_BATCH, SAMPLES, SAVED, LAST = 8, 24, 4, 7
# Each layout: its ranks, and the sizes for DistributedConfig.
LAYOUTS = {
    "dense": (1, {}),
    "ddp": (2, {}),
    "fsdp": (2, {"fsdp_size": 2}),
    "fsdp_ep": (2, {"fsdp_size": 2, "ep_size": 2}),
    "tp": (2, {"tp_size": 2}),
    "tp_ep": (2, {"tp_size": 2, "ep_size": 2}),
    "ep_alone": (2, {"tp_size": 2, "ep_size": 2, "tp_plan": {}}),
    "fsdp4_ep2": (4, {"fsdp_size": 4, "ep_size": 2}),
    "hsdp_ep": (4, {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2}),
    "fsdp_tp_ep4": (4, {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}),
}
SHORT = [
    ("fsdp_ep", "fsdp_ep"),
    ("tp_ep", "tp_ep"),
    ("fsdp_ep", "tp_ep"),
    ("fsdp_ep", "fsdp_tp_ep4"),
    ("tp_ep", "dense"),
    ("dense", "fsdp_ep"),
]
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "scores": (5, 1, 2),
    "save_total_limit": 2,
    "max_steps": 6,
}


class Recorder(TrainerCallback):
    """Notes each update's batches, and the whole state before the given updates."""

    def __init__(self, trainer, *steps):
        self.batches, self.states = {}, {}
        self._trainer, self._steps = trainer, steps
        trainer.add_callback(self)
        trainer.model.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, model, args, kwargs):
        if model.training:
            batch = [kwargs[key].tolist() for key in ("labels", "input_ids")]
            self.batches.setdefault(self._trainer.state.global_step, []).append(batch)

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        if state.global_step in self._steps:
            whole = moe.whole_state(self._trainer.model, optimizer)
            self.states[state.global_step] = whole


def trainer_for(layout, folder, name, *, wrap=lambda model: model, **more):
    count, sizes = LAYOUTS[layout] if isinstance(layout, str) else layout
    shares = count // sizes.get("tp_size", 1)
    settings = {
        "make_model": lambda: wrap(moe.from_pretrained(Path(folder, "model"), **sizes)),
        "per_device_train_batch_size": 2 if shares > 1 else 4,
        "gradient_accumulation_steps": 2 if shares < 4 else 1,
        "weight_decay": 0.1,
        "max_steps": LAST,
        "save_steps": SAVED,
        "given": {
            "train_dataset": trainers.samples(SAMPLES),
            "data_collator": noisy_collator,
        },
    }
    # accelerate allows tensor parallelism on any device but the CPU.
    with mock.patch.object(Accelerator, "multi_device", "tp_size" in sizes):
        return make_trainer(Path(folder, name), **settings | more)


def ending(trainer):
    varying = ("runtime", "per_second", "train_loss", "preparation_time")
    return {
        "state": moe.whole_state(trainer.model, trainer.optimizer),
        "log": [
            {key: value for key, value in entry.items() if not key.endswith(varying)}
            for entry in trainer.state.log_history
        ],
    }


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def run_and_stop(folder, layouts):
    """The plain Trainer's whole run is the oracle. Ours stops after its first save."""
    results = {}
    for layout in layouts:
        plain = trainer_for(layout, folder, "plain", plain=True, save_strategy="no")
        recorder = Recorder(plain, SAVED)
        plain.train()
        results[layout] = ending(plain) | {
            "at_save": recorder.states[SAVED],
            "batches": recorder.batches,
        }
        with pytest.raises(Stopped):
            trainer_for(layout, folder, layout, callbacks=[StopAt(SAVED)]).train()
    return results


def resume(folder, pairs):
    results = {}
    for source, target in pairs:
        trainer = trainer_for(target, folder, f"{source}-{target}", init_seed=1)
        recorder = Recorder(trainer, SAVED)
        if source != target:
            trainer.add_callback(StopAt(SAVED + 1))
        with warnings_logged() as warnings, contextlib.suppress(Stopped):
            trainer.train(Path(folder, source, "_async-checkpoints"))
        results[source, target] = ending(trainer) | {
            "at_save": recorder.states[SAVED],
            "batches": recorder.batches,
            "experts": moe.share_held(trainer.model, "experts"),
            "warnings": warnings,
        }
    return results


def launch(function, folder, cases, layout_of):
    """Run all cases with as many ranks in one launch. Returns each case's ranks."""
    results = {}
    for count in sorted({LAYOUTS[layout_of(case)][0] for case in cases}):
        own = [case for case in cases if LAYOUTS[layout_of(case)][0] == count]
        call = moe.with_shared_groups, function, folder, own
        ranks = run_ranks(count * (count > 1), *call, timeout=800)
        results |= {case: [rank[case] for rank in ranks] for case in own}
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    moe.save_qwen3_moe(folder / "model", attention_dropout=0.1)
    return folder


def into(target):
    """From the same layout, and from some that differ from it in each way."""
    sources = dict.fromkeys([target, "dense", "fsdp_ep", "tp", "fsdp_tp_ep4"])
    pairs = [(source, target) for source in sources]
    return pytest.param(pairs, id=target, marks=pytest.mark.long)


@pytest.fixture(scope="module")
def uninterrupted():
    return {}


@pytest.fixture(
    scope="module", params=[pytest.param(SHORT, id="short"), *map(into, LAYOUTS)]
)
def runs(request, folder, uninterrupted):
    """For each pair of layouts, the uninterrupted run's ranks and the resumed ones."""
    pairs = request.param
    sources = sorted({source for source, _ in pairs} - uninterrupted.keys())
    uninterrupted |= launch(run_and_stop, folder, sources, lambda layout: layout)
    resumed = launch(resume, folder, pairs, lambda pair: pair[1])
    return {pair: (uninterrupted[pair[0]], resumed[pair]) for pair in pairs}


def test_the_same_layout_ends_as_the_uninterrupted_run(runs):
    for (source, target), ranks in runs.items():
        for plain, resumed in zip(*ranks, strict=True) if source == target else ():
            assert sorted(resumed["batches"]) == list(range(SAVED, LAST)), source
            assert resumed["batches"].items() <= plain["batches"].items(), source
            assert_equal(resumed["state"], plain["state"])
            # A checkpoint holds rank 0's history.
            log = ranks[0][0]["log"][:SAVED] + plain["log"][SAVED:]
            assert resumed["log"] == log, source
            assert resumed["warnings"] == [], source


def test_any_layout_gets_the_weights_and_moments_and_trains_on(runs):
    for (source, target), (plain, resumed) in runs.items():
        sizes = LAYOUTS[target][1]
        parts = sizes.get("fsdp_size", 1) * sizes.get("tp_size", 1)
        for rank in resumed:
            assert rank["experts"] == (1 if target == "tp" else 1 / parts), target
            assert_equal(rank["at_save"], plain[0]["at_save"])
            assert_equal(rank["state"], resumed[0]["state"])
            rates = (
                log[SAVED]["learning_rate"] for log in (rank["log"], plain[0]["log"])
            )
            assert len(set(rates)) == 1, (source, target)
            assert all("RNG" in line for line in rank["warnings"]), (source, target)
        name = "model.layers.0.mlp.experts.down_proj"
        assert not resumed[0]["state"][name].equal(resumed[0]["at_save"][name])


def samples_of(ranks):
    batches = (batch for rank in ranks for batch in rank["batches"][SAVED])
    return {tuple(row) for labels, _ in batches for row in labels}


def test_any_layout_goes_on_from_the_same_sample(runs):
    for pair, (plain, resumed) in runs.items():
        assert samples_of(resumed) == samples_of(plain), pair
        assert len(samples_of(resumed)) == GLOBAL_BATCH


def test_tensor_parallel_ranks_draw_the_same_random_numbers(runs):
    for pair, (_, resumed) in runs.items():
        if "tp_size" in LAYOUTS[pair[1]][1]:
            for first, second in zip(resumed[::2], resumed[1::2], strict=True):
                assert first["batches"] == second["batches"], pair


class Halving(Trainer):
    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self.model.lm_head.weight.detach().mul_(0.5)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def use_the_arguments(folder, layout):
    make = partial(trainer_for, layout, folder, f"best-{layout}", **BEST)
    first = make(callbacks=[StopAt(4)])
    recorder = Recorder(first, 2)
    with pytest.raises(Stopped):
        first.train()
    state = moe.whole_state(first.model, first.optimizer)
    trainer = make(trainer_class=Halving)
    halved = Recorder(trainer, 4)
    trainer.evaluate()  # It leaves some of FSDP's weights gathered.
    trainer.train(resume_from_checkpoint=True)
    state["lm_head.weight"] /= 2
    assert_equal(halved.states[4], state)
    best = {name: recorder.states[2][name] for name in trainer.model.state_dict()}
    ended = moe.whole_state(trainer.model, trainer.optimizer)
    assert_equal({name: ended[name] for name in best}, best)
    trainer.save_model(Path(folder, f"final-{layout}"))
    return best, trainer.checkpointer.path


@pytest.mark.parametrize(
    "layout",
    ["fsdp_ep"]
    + [pytest.param(n, marks=pytest.mark.long) for n in ("tp_ep", "fsdp_tp_ep4")],
)
def test_the_best_model_the_limit_save_model_and_an_override_work(folder, layout):
    (best, path), *_ = run_ranks(LAYOUTS[layout][0], use_the_arguments, folder, layout)
    assert [checkpoint.step for checkpoint in list_checkpoints(path)] == [2, 6]
    assert_equal(moe.from_pretrained(folder / f"final-{layout}").state_dict(), best)


def refuse_and_shard(folder):
    stages = trainer_for((2, {"pp_size": 2}), folder, "stages")
    with pytest.raises(UsageError, match="pp_size"):
        stages.train()
    plain = trainer_for("ddp", folder, "old", plain=True)
    theirs = Recorder(plain, SAVED)
    plain.train()
    dist.barrier()
    trainer = trainer_for("fsdp_ep", folder, "old")
    assert not trainer.place_model_on_device
    ours = Recorder(trainer, SAVED)
    trainer.train(resume_from_checkpoint=Path(folder, "old", f"checkpoint-{SAVED}"))
    assert_equal(ours.states, theirs.states)


def test_stages_are_refused_and_the_plain_trainers_checkpoint_is_sharded(folder):
    run_ranks(2, refuse_and_shard, folder)


VARIANTS = {
    "lora": {"wrap": with_lora},
    "bf16": {"bf16": True},
    "activation_checkpointing": {"activation_checkpointing": True},
    "overlap": {"checkpoint_options": {"overlap": True}},
    "each_epoch": {"save_strategy": "epoch", "eval_strategy": "epoch"},
    "stream": {"given": {"train_dataset": trainers.Stream()}},
    "workers": {
        "dataloader_num_workers": 1,
        "dataloader_multiprocessing_context": "fork",
    },
}


def stop_and_resume(folder, layout, name):
    make = partial(trainer_for, layout, folder, f"{name}-{layout}", **VARIANTS[name])
    plain = make(plain=True, save_strategy="no")
    plain.train()
    with pytest.raises(Stopped):
        make(callbacks=[StopAt(SAVED + 1)]).train()
    trainer = make(init_seed=1)
    with warnings_logged() as warnings:
        trainer.train(resume_from_checkpoint=True)
    assert_equal(ending(trainer)["state"], ending(plain)["state"])
    assert trainers.steps_of(trainer).trained[0] > 1
    assert warnings == []


@pytest.mark.long
@pytest.mark.parametrize("layout", ["fsdp_ep", "tp_ep"])
@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings_resume_exactly(folder, layout, name):
    run_ranks(2, stop_and_resume, folder, layout, name)
