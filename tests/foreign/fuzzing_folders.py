"""Damages whole checkpoints at random, then opens, reads and loads them.

    python -m tests.foreign.fuzzing_folders FOLDER SEED ROUNDS

It adds a few checkpoints to those in FOLDER. Files are changed in place, and put back.
"""

import json
import logging
import random
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from torch.distributed.checkpoint.state_dict import get_state_dict

from asyncckpt import AsyncCheckpointer, open_checkpoint
from asyncckpt.errors import CheckpointNotFoundError, HostMemoryError, MismatchError
from asyncckpt.load.checkpoint import reader_of
from tests.foreign import fuzzing

JSON_VALUES = [
    *fuzzing.EDGES,
    *(-1, 0.5, 1e400, 10**30, None, True, "", "../a", "/", "a\0", "F64", "\ud800"),
    *([], [[]], [0, 0], [3, 2, 1], [1 << 40, 0], {}, {"a": {}}),
]


def new_job():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def write_checkpoints(root):
    torch.manual_seed(0)
    sizes = ["hidden_size", "intermediate_size", "vocab_size"]
    counts = ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    config = dict.fromkeys(sizes, 4) | dict.fromkeys(counts, 1)
    experts = transformers.MixtralConfig(**config, num_local_experts=2)
    hub_model = transformers.MixtralForCausalLM(experts)
    hub_model.save_pretrained(root / "hub", max_shard_size=500)

    model, optimizer, scheduler = new_job().values()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    state = {
        "model": weights,
        "optimizer": moments,
        "scheduler": scheduler.state_dict(),
    }
    dcp.save(state | {"step": 1}, checkpoint_id=root / "dcp")
    (root / "plain").mkdir()
    state |= {"optimizer": optimizer.state_dict(), "epoch": 1}
    torch.save(state, root / "plain" / "step_1.pt")

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(model, optimizer, scheduler)
    accelerator.save_state(root / "save_state")

    arguments = transformers.TrainingArguments(
        root / "trainer", max_steps=1, save_steps=1, use_cpu=True, report_to=[]
    )
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
    transformers.Trainer(hub_model, arguments, train_dataset=rows).train()


def changed_json(data, rng):
    """Replace or drop one value, at any depth."""
    root, places = [json.loads(data)], []
    nodes = [root]
    for node in nodes:
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                nodes.append(node[key])
    (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if node is not root and rng.random() < 0.2:
        del node[key]
    else:
        value = rng.choice([other[other_key], rng.choice(JSON_VALUES)])
        node[key] = json.loads(json.dumps(value))
    return json.dumps(root[0]).encode()


def changed_slice(data, rng):
    """Change one of the archives that lie end to end in a DCP file."""
    slices = data.split(b"PK\x05\x06")
    at = rng.randrange(len(slices) - 1)
    start = sum(len(each) + 4 for each in slices[:at]) + (18 if at else 0)
    stop = sum(len(each) + 4 for each in slices[: at + 1]) + 18
    archive = fuzzing.with_pickle_in_place(data[start:stop], rng)
    return data[:start] + archive + data[stop:]


def changed(path, siblings, rng):
    """Return other bytes for a file, mostly such as get past its checksums."""
    data, chance = path.read_bytes(), rng.random()
    if chance < 0.03:
        return None
    if chance < 0.08:
        return rng.choice(siblings).read_bytes()
    if chance < 0.2:
        return fuzzing.mutate(data, rng, keep_length=chance < 0.15)
    if path.suffix == ".json":
        return changed_json(data, rng)
    if path.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = changed_json(data[8:end], rng)
        return len(header).to_bytes(8, "little") + header + data[end:]
    if path.name == ".metadata":
        return fuzzing.swap_opcodes(data, rng)
    if not data.startswith(b"PK"):
        return fuzzing.mutate(data, rng)
    if path.suffix == ".distcp":
        return changed_slice(data, rng)
    return fuzzing.with_pickle(data, lambda old: fuzzing.swap_opcodes(old, rng))


def read(folder, rng):
    checkpoint = open_checkpoint(folder)
    names = checkpoint.names()
    for name in rng.sample(names, min(len(names), 3)):
        checkpoint.read(name)
    checkpoint.verify()
    source = reader_of(checkpoint)
    with source.naming_damage():  # Only a load reads the generators.
        source.index(min(checkpoint.world_size - 1, 1))


def load(folder):
    job = new_job()
    before = job["model"].weight.clone()
    with AsyncCheckpointer(job, folder.parent / "run") as checkpointer:
        try:
            checkpointer.load(folder)
        except MismatchError:
            assert torch.equal(before, job["model"].weight)
            raise


def use(folder, rng):
    read(folder, rng)
    if folder.name in ("dcp", "plain", "save_state"):
        load(folder)


def main(root, seed, rounds):
    logging.disable()
    write_checkpoints(Path(root))
    files = {
        folder: sorted(path for path in folder.rglob("*") if path.is_file())
        for folder in sorted(Path(root).iterdir())
    }

    def attempt(rng):
        folder = rng.choice(list(files))
        weights = [4 if path.name == ".metadata" else 1 for path in files[folder]]
        (path,) = rng.choices(files[folder], weights)
        good, bad = path.read_bytes(), changed(path, files[folder], rng)
        try:
            path.unlink()
            if bad is not None:
                path.write_bytes(bad)
            use(folder, rng)
        finally:
            path.write_bytes(good)

    for folder in files:
        use(folder, random.Random(0))
    refusals = (
        *fuzzing.REFUSALS,
        CheckpointNotFoundError,
        HostMemoryError,
        MismatchError,
    )
    fuzzing.fuzz(attempt, int(seed), int(rounds), refusals)


if __name__ == "__main__":
    main(*sys.argv[1:])
