"""Unchanged bytes are sent once, and a bad source never reaches a new checkpoint."""

import logging

import pytest
import torch

from asyncckpt import AsyncCheckpointer, list_checkpoints, open_checkpoint
from asyncckpt.format import shards
from asyncckpt.storage import Location, Storage
from tests.support.proxy import FaultyProxy, Status
from tests.support.ranks import run_ranks
from tests.support.reflinks import reflink_folder
from tests.support.strategies import VOCAB, build, full_weights, train_step

MIB = 1 << 20


def sent(requests):
    """Request lines, headers and bodies."""
    return sum(
        len(r.path) + len(bytes(r.headers)) + int(r.headers.get("Content-Length", 0))
        for r in requests
    )


def copies(requests):
    return sum(
        "x-amz-copy-source" in r.headers or "rewriteTo" in r.path for r in requests
    )


class Lora(torch.nn.Module):
    def __init__(self):
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        config = LlamaConfig(
            vocab_size=VOCAB,
            hidden_size=256,
            intermediate_size=1024,
            num_hidden_layers=2,
            num_attention_heads=4,
            use_cache=False,
        )
        adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
        self.peft = get_peft_model(LlamaForCausalLM(config), adapter)

    def forward(self, batch):
        return self.peft(input_ids=batch, labels=batch).loss


def train_with_lora(places, seed):
    """Resume if there is a checkpoint, then save twice. Return the weights."""
    results = {}
    for strategy, (url, options) in places.items():
        accelerator, *training, loader = build(strategy, make_model=Lora, seed=seed)
        with AsyncCheckpointer(
            accelerator, url, storage_options=options, keep_last=1
        ) as checkpointer:
            resumed = checkpointer.load()
            first = resumed.step + 1 if resumed else 1
            results[strategy, "loaded"] = full_weights(accelerator, training[0])
            for step, batch in zip((first, first + 1), loader, strict=False):
                train_step(accelerator, *training, batch)
                checkpointer.save(step)
        results[strategy, "saved"] = full_weights(accelerator, training[0])
    return results


def test_a_lora_run_sends_its_base_once_even_across_a_resume(moto, minio, gcs):
    servers = {"ddp": moto, "zero3": minio, "fsdp2": gcs}
    with FaultyProxy(moto) as a, FaultyProxy(minio) as b, FaultyProxy(gcs) as c:
        proxies = dict(zip(servers, (a, b, c), strict=True))
        places = {s: (servers[s].fresh_url(), proxies[s].options) for s in servers}
        before = run_ranks(2, train_with_lora, places, 0, timeout=300)[0]
        after = run_ranks(2, train_with_lora, places, 1, timeout=300)[0]
    for strategy, server in servers.items():
        url = places[strategy][0]
        (last,) = list_checkpoints(url, storage_options=server.options)
        by_step = [
            sent(r for r in proxies[strategy].requests if is_upload(r, step))
            for step in (1, 2, 3, 4)
        ]
        assert by_step[0] > last.nbytes > 8 * MIB
        assert all(0 < count < 0.03 * last.nbytes for count in by_step[1:]), by_step
        torch.testing.assert_close(
            after[strategy, "loaded"], before[strategy, "saved"], rtol=0, atol=0
        )
        for name, weight in after[strategy, "saved"].items():
            assert torch.equal(last.read(f"model/{name}"), weight), name


def is_upload(request, step):
    """Whether it makes a file in that step's folder. A rewrite names its source too."""
    target = request.path.rpartition("rewriteTo")[2]
    return request.method in ("PUT", "POST") and f"step-{step:08d}" in target


@pytest.fixture
def model(monkeypatch):
    """Two shards of two hash blocks each, both of a frozen tensor."""
    monkeypatch.setattr(shards, "FILE_BYTES", 5 * MIB)
    return torch.nn.Embedding(10 * 1024, 256).requires_grad_(False)


def assert_holds(checkpoint, model):
    assert torch.equal(checkpoint.read("model/weight"), model.weight)


def test_content_decides_and_not_requires_grad(minio, model):
    with FaultyProxy(minio) as proxy:
        checkpointer = AsyncCheckpointer(
            {"model": model}, minio.fresh_url(), storage_options=proxy.options
        )

        def copies_in_save(step):
            proxy.requests.clear()
            checkpoint = checkpointer.save(step).result()
            assert_holds(checkpoint, model)
            return copies(proxy.requests)

        assert copies_in_save(1) == 0
        model.weight.data[-1, -1] += 1  # past the first block, and unseen by torch
        assert copies_in_save(2) == 1
        model.requires_grad_(True)
        assert copies_in_save(3) == 2


@pytest.mark.parametrize("store", ["reflink", "minio", "gcs"])
def test_damage_to_one_checkpoint_stops_there(
    store, model, request, tmp_path, monkeypatch
):
    with reflink_folder(tmp_path, monkeypatch) as folder:
        url, options = folder, None
        if store != "reflink":
            server = request.getfixturevalue(store)
            url, options = server.fresh_url(), server.options
        checkpointer = AsyncCheckpointer({"model": model}, url, storage_options=options)
        old = Storage(Location.parse(checkpointer.save(1).result().path), options)
        first, second = (f"rank-00000-00{n}.safetensors" for n in (0, 1))
        flipped = bytearray(old.read(first, 8 * MIB))
        flipped[-1] ^= 1
        old.delete([first, second])
        old.write(lambda _: first, memoryview(flipped))
        assert_holds(checkpointer.save(2).result(), model)
        checkpointer.save(3).result()
        for step in (1, 2):
            path = open_checkpoint(url, step, storage_options=options).path
            Storage(Location.parse(url), options).remove_folder(path.rpartition("/")[2])
        assert_holds(open_checkpoint(url, storage_options=options), model)


def test_a_store_that_never_copies_is_asked_ever_less_often(minio, caplog):
    model = torch.nn.Embedding(1024, 256)
    with FaultyProxy(minio) as proxy, caplog.at_level(logging.WARNING, "asyncckpt"):
        checkpointer = AsyncCheckpointer(
            {"model": model}, minio.fresh_url(), storage_options=proxy.options
        )
        checkpointer.save(0).result()
        asked = []
        for step in range(1, 10):
            proxy.requests.clear()
            if step in (1, 2, 4):
                proxy.inject(Status(403), method="PUT", key="-000.safetensors")
            checkpoint = checkpointer.save(step).result()
            asked.append(copies(proxy.requests))
        assert_holds(checkpoint, model)
    assert asked == [1, 1, 0, 1, 0, 0, 0, 1, 1]
    assert caplog.text.count("unchanged tensors are written again") == 1
