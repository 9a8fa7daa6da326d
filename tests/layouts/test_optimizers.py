"""Any optimizer is exact in its own layout. Elsewhere it is exact, or refused."""

import pytest
import torch

from asyncckpt import MismatchError
from tests.resume.harness import (
    Job,
    Launch,
    chosen,
    digest,
    first_run,
    second_run,
)
from tests.support.strategies import TinyLM


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def muon(model):
    return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.01)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2, history_size=3)


def schedule_free(model):
    import schedulefree

    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), warmup_steps=4)
    optimizer.train()
    return optimizer


def adam_8bit(model):
    import bitsandbytes

    return bitsandbytes.optim.Adam8bit(model.parameters(), min_8bit_size=256)


class AnyJob(Job):
    def step(self, batch):
        if not isinstance(self.optimizer.optimizer, torch.optim.LBFGS):
            return super().step(batch)

        def closure():
            self.optimizer.zero_grad()
            self.accelerator.backward(loss := self.model(batch))
            return self.accelerator.reduce(loss.detach(), "mean")

        self.optimizer.step(closure)
        return batch.tolist()

    def state(self):
        """Of whole weights, as torch gives it."""
        return frozen(self.optimizer.state_dict()["state"])


def frozen(value):
    if isinstance(value, dict):
        return {key: frozen(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [frozen(inner) for inner in value]
    return (value.dtype, digest(value)) if torch.is_tensor(value) else value


def job(strategy, optimizer):
    def make(seed):
        return AnyJob(
            strategy,
            seed=seed,
            make_model=lambda: TinyLM(depth=1),
            make_optimizer=optimizer,
        )

    return make


# The optimizer, where it is saved on two ranks, and where it is then loaded on one.
CASES = {
    f"{optimizer.__name__}-{saved}-to-{other}": (optimizer, saved, other, verdict)
    for optimizer, saved, other, verdict in (
        (sgd, "zero3", "fsdp2", "recut"),
        (muon, "fsdp2", "ddp", "recut"),
        (adafactor, "ddp", "ddp", "whole"),
        (adafactor, "fsdp1_flat", "ddp", "refused"),
        (adafactor, "ddp", "zero2", "refused"),
        (lbfgs, "ddp", "ddp", "whole"),
        (schedule_free, "ddp", "ddp", "whole"),
        (schedule_free, "fsdp1", "ddp", "refused"),
        (schedule_free, "fsdp2", "fsdp2", "refused"),
        (schedule_free, "zero3", "zero3", "refused"),
        (adam_8bit, "ddp", "ddp", "whole"),
        (adam_8bit, "zero2", "zero2", "refused"),
    )
}


def state_of(job, verdict):
    return job.moments() if verdict == "recut" else verdict == "whole" and job.state()


def first(name, root):
    optimizer, strategy, _, verdict = CASES[name]
    ran, outcome = first_run(job(strategy, optimizer), root / name)
    ran.checkpointer(root / f"{name}-end").save(6).result()
    return outcome, ran.weights(), state_of(ran, verdict)


def second(name, root):
    optimizer, strategy, *_ = CASES[name]
    return second_run(job(strategy, optimizer), root / name)[1]


def elsewhere(name, root):
    optimizer, _, strategy, verdict = CASES[name]
    other = job(strategy, optimizer)(seed=9)
    checkpointer = other.checkpointer(root / f"{name}-end")
    if verdict == "refused":
        before = other.weights()
        with pytest.raises(MismatchError, match=r"the state of optimizer \(\w+\.\w+\)"):
            checkpointer.load()
        assert other.weights() == before
        assert "Not restored" in "".join(checkpointer.load(strict=False).notes)
    else:
        checkpointer.load()
    found = other.weights(), state_of(other, verdict)
    other.train(1)
    return found


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    root, names = tmp_path_factory.mktemp("runs"), chosen(request)
    phases = (2, first), (2, second), (1, elsewhere)
    return [Launch(ranks, function, names, root) for ranks, function in phases]


@pytest.mark.parametrize("case", CASES)
def test_the_same_layout_resumes_exactly(runs, case):
    assert runs[1][case] == [outcome for outcome, *_ in runs[0][case]]


@pytest.mark.parametrize("case", CASES)
def test_another_layout_is_exact_or_refused_by_name(runs, case):
    assert runs[2][case][0] == runs[0][case][0][1:]
