"""What must hold on a GPU. It imports nothing but our core dependencies.

Each check takes a device and an empty folder. The suite also runs them on the CPU, so
that a failure on a GPU is the CUDA path's and not the check's.
"""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from asyncckpt import AsyncCheckpointer
from asyncckpt.staging.buffers import pool
from tests.support.ranks import run_ranks

WIDTH = 257


def build(device, seed):
    torch.manual_seed(seed)
    layers = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, 3)
    model = nn.Sequential(*layers).to(device)
    model[0].weight.data = model[0].weight.data.t()  # not contiguous
    return model


def train(model, optimizer, device, steps):
    for _ in range(steps):
        model(torch.randn(8, WIDTH, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def keep_busy(device):
    """Hold the stream for about a second, so that the host runs far ahead of it."""
    if device.type == "cuda":
        torch.cuda._sleep(2_000_000_000)


def weights(model):
    return [
        p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()
    ]


def assert_resumes(make, device, folder, **options):
    """Train on at once after the save, then get to the same weights from it."""
    ends = []
    for seed in (0, 1):
        source, model, optimizer = make(seed)
        with AsyncCheckpointer(source, folder, **options) as checkpointer:
            if checkpointer.load() is None:
                assert seed == 0
                train(model, optimizer, device, 2)
                keep_busy(device)
                checkpointer.save(2)
            train(model, optimizer, device, 3)
        ends.append(weights(model))
    assert all(map(torch.equal, *ends))


def plain(device, **options):
    def make(seed):
        model = build(device, seed)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        return {"model": model, "optimizer": optimizer}, model, optimizer

    return make


def check_exact_resume(device, folder):
    assert_resumes(plain(device), device, folder)


def check_exact_resume_with_overlap(device, folder):
    assert_resumes(plain(device), device, folder, overlap=True)


def check_exact_resume_through_a_window(device, folder):
    def make(seed):
        model = build(device, seed)
        model.extra = nn.Parameter(torch.randn(1 << 20, device=device))  # of 4 MiB
        model.register_forward_hook(lambda m, _, out: out * m.extra.mean())
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer}, model, optimizer

    for overlap in (False, True):
        path = f"{folder}/{overlap}"
        assert_resumes(make, device, path, host_memory="1MiB", overlap=overlap)


def check_exact_resume_of_a_fused_optimizer(device, folder):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Linear(WIDTH, 3, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return {"model": model, "optimizer": optimizer}, model, optimizer

    assert_resumes(make, device, folder, overlap=True)


def check_the_snapshot_is_the_state_at_the_call(device, folder):
    on_device, on_host = nn.Linear(WIDTH, WIDTH, device=device), nn.Linear(WIDTH, WIDTH)
    models = {"device": on_device, "offloaded": on_host}
    with AsyncCheckpointer(models, folder) as checkpointer, torch.no_grad():
        checkpointer.save(0).result()
        keep_busy(device)
        for model in models.values():
            model.weight.fill_(1)
        pending = checkpointer.save(1)
        if device.type == "cuda":
            assert not torch.cuda.current_stream().query(), "save waited for the GPU"
        for model in models.values():
            model.weight.fill_(2)
        for name in models:
            assert pending.result().read(f"{name}/weight").eq(1).all()


def check_one_buffer_is_pinned_until_close(device, folder):
    with AsyncCheckpointer({"model": build(device, 0)}, folder) as checkpointer:
        buffers = []
        for step in range(2):
            checkpointer.save(step)
            checkpointer.wait()
            buffers.append(pool.take(1))
            pool.give_back(buffers[-1])
        assert buffers[0] is buffers[1]
        whole = torch.frombuffer(buffers[0].bytes, dtype=torch.uint8)
        assert whole.is_pinned() == (device.type == "cuda")
    assert not whole.is_pinned()


def check_loader_workers_fork_beside_a_save(device, folder):
    loader = DataLoader(range(8), batch_size=2, num_workers=2)
    with AsyncCheckpointer({"model": build(device, 0)}, folder) as checkpointer:
        for step in range(2):
            checkpointer.save(step)
            assert sum(int(batch.sum()) for batch in loader) == 28
        checkpointer.save(2).result().verify()


def check_ddp_and_fsdp2_on_real_ranks(device, folder):
    on_gpu = device.type == "cuda"
    count = min(torch.cuda.device_count(), 2) if on_gpu else 2
    os.environ["TEST_BACKEND"] = "nccl" if on_gpu else "gloo"
    try:
        run_ranks(count, _on_a_rank, device.type, folder)
    finally:
        del os.environ["TEST_BACKEND"]


def _on_a_rank(kind, folder):
    accelerator = Accelerator(cpu=kind == "cpu")
    device = accelerator.device

    def ddp(seed):
        accelerator.free_memory()
        model = build(device, seed)
        prepared = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        return accelerator, *prepared

    def fsdp2(seed):
        torch.manual_seed(seed)
        model = nn.Linear(WIDTH, 5, device=device)
        fully_shard(model, mesh=init_device_mesh(kind, (dist.get_world_size(),)))
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer}, model, optimizer

    for make in (ddp, fsdp2):
        for overlap in (False, True):
            path = f"{folder}/{make.__name__}-{overlap}"
            assert_resumes(make, device, path, overlap=overlap)
    if kind == "cuda" and device.index:
        assert not torch._C._cuda_hasPrimaryContext(0), "a context was made on GPU 0"


CHECKS = [
    check for name, check in globals().copy().items() if name.startswith("check_")
]
