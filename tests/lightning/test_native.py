"""A job starts from a checkpoint that Lightning wrote, under any strategy."""

import os
from itertools import product

import pytest
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

from asyncckpt import UnsupportedStateError, list_checkpoints
from asyncckpt.integrations.lightning import AsyncCheckpoint
from tests.lightning.layouts import STRATEGIES, run
from tests.support.ranks import run_ranks

LONG = bool(os.environ.get("ASYNCCKPT_LONG"))
MOVES = (
    list(product(STRATEGIES, STRATEGIES))
    if LONG
    else [("ddp", "zero3"), ("zero3", "fsdp2"), ("fsdp2", "ddp")]
)


def lightnings_own(layout, folder, *others):
    module = run(
        layout, max_epochs=1, callbacks=[*others, ModelCheckpoint(folder, "old")]
    )
    return module.seen["end"], folder / "old.ckpt"


def move(folder):
    saved = {
        s: lightnings_own(s, folder / s) for s in dict.fromkeys(s for s, _ in MOVES)
    }
    results = {}
    for source, layout in MOVES:
        state, path = saved[source]
        ours = [AsyncCheckpoint(folder / f"{source}-{layout}")]
        module = run(layout, seed=1, max_epochs=2, callbacks=ours, ckpt_path=path)
        rate = module.trace[1][-1]
        tested = run(layout, "validate", seed=1, callbacks=ours, ckpt_path=path)
        results[source, layout] = (
            module.seen["start"] == state,
            module.trace[0][:2],
            rate,
            tested.result[0]["val_loss"],
        )
    average = [EMAWeightAveraging(use_buffers=False)]
    _, path = lightnings_own("ddp", folder / "averaged", *average)
    with pytest.raises(UnsupportedStateError, match="changes the weights"):
        run(
            "zero2",
            callbacks=[*average, AsyncCheckpoint(folder / "no")],
            ckpt_path=path,
        )
    return results


def test_sharded_and_whole_checkpoints_load_into_other_strategies(tmp_path):
    results, _ = run_ranks(2, move, tmp_path, timeout=900 if LONG else 240)
    for (source, layout), (is_equal, place, rate, loss) in results.items():
        assert (is_equal, place) == (True, (5, 1)), (source, layout)
        assert rate == pytest.approx(0.01 * 0.95**5)
        assert loss == pytest.approx(
            run(
                "single",
                "validate",
                ckpt_path=tmp_path / source / "old.ckpt",
                callbacks=[AsyncCheckpoint(tmp_path / "none")],
            ).result[0]["val_loss"],
            rel=1e-5,
        )
        assert [c.step for c in list_checkpoints(tmp_path / f"{source}-{layout}")] == [
            10
        ]


@pytest.mark.parametrize("step", [3, 5])
def test_a_ckpt_file_resumes_as_in_lightning_and_then_exactly(tmp_path, step):
    saver = ModelCheckpoint(tmp_path, "old", every_n_train_steps=step)
    run("single", max_steps=step, callbacks=[saver])
    start = {"ckpt_path": tmp_path / "old.ckpt", "dropout": 0.0}
    plain = run("single", **start)
    ours = run("single", callbacks=[AsyncCheckpoint(tmp_path / "a", every=1)], **start)
    assert ours.seen["start"] == plain.seen["start"]
    assert [each[:3] for each in ours.trace] == [each[:3] for each in plain.trace]

    first = list_checkpoints(tmp_path / "a")[0]
    assert first.step == step + 1
    start["ckpt_path"] = first.path
    resumed = run(
        "single", seed=1, callbacks=[AsyncCheckpoint(tmp_path / "b")], **start
    )
    assert resumed.trace == ours.trace[-len(resumed.trace) :]
    assert resumed.seen["end"] == ours.seen["end"]
