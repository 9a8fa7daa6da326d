"""What can happen to a node's tier folder, with or without a job at work in it."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

_FILES = {
    "shard": "rank-*.safetensors",
    "index": "rank-*.json",
    "manifest": "manifest.json",
    "anything": "*",
}
DAMAGES = [
    "wipe",
    *(f"{how} {what}" for how in ("flip", "truncate", "delete") for what in _FILES),
]


def damage(node_folder, kind, seed):
    """Wipe the folder, or spoil some files of one kind in each of its checkpoints."""
    if kind == "wipe":
        shutil.rmtree(node_folder, ignore_errors=True)
        return
    (how, what), chance = kind.split(), random.Random(seed)
    for folder in _listed(Path(node_folder), "run-*", "run-*/step-*"):
        files = [file for file in _listed(folder, _FILES[what]) if file.is_file()]
        for file in chance.sample(files, chance.randint(bool(files), len(files))):
            with suppress(FileNotFoundError):
                _spoil(file, how, chance)


def _listed(folder, *patterns):
    with suppress(FileNotFoundError):  # The job may be pruning it.
        return sorted(path for pattern in patterns for path in folder.glob(pattern))
    return []


def _spoil(path, how, chance):
    if how == "delete":
        path.unlink()
        return
    with path.open("r+b") as file:
        if data := file.read():
            file.seek(at := chance.randrange(len(data)))
            if how == "truncate":
                file.truncate()
            else:
                file.write(bytes([data[at] ^ 1 << chance.randrange(8)]))
