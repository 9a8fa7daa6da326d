"""``ls`` and ``gc`` on a node's folder of a local tier. Neither contacts the run."""

from __future__ import annotations

from typing import Any

from asyncckpt.cli.output import (
    Column,
    iso_time,
    local_time,
    print_json,
    print_table,
    say,
    say_freed,
)
from asyncckpt.format.names import step_text
from asyncckpt.log import size_text
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Folder
from asyncckpt.tier.folder import NodeFolder, is_node_folder

_COLUMNS = (
    Column("STEP", right=True),
    Column("STATE"),
    Column("SIZE", right=True),
    Column("RANKS", right=True, spare=2),
    Column("SAVED", spare=3),
    Column("FOLDER", spare=1),
)


def node_folders(storage: Storage, saves: list[Folder]) -> list[NodeFolder]:
    """Return each run's folder if this is a tier's path, or one such folder itself.

    A place with ``saves`` of its own is a run, whatever else lies in it.
    """
    place = storage.location
    if not place.is_local:
        return []
    places = [place]
    if not is_node_folder(place.name):
        names = (e.name for e in storage.list() if e.is_folder and not e.is_link)
        places = [place / name for name in names if is_node_folder(name) and not saves]
    folders = (NodeFolder(each, storage.timeout) for each in places)
    return [folder for folder in folders if folder.run_path()]


def ls_tier(nodes: list[NodeFolder], as_json: bool) -> None:
    saves = [[_look(node, folder) for folder in node.folders()] for node in nodes]
    _show(nodes, saves, as_json)


def gc_tier(
    nodes: list[NodeFolder], *, delete: bool, job_ended: bool, as_json: bool
) -> None:
    """Without ``job_ended``, only saves that were killed before their manifest go."""
    saves = [[_look(node, folder) for folder in node.folders()] for node in nodes]
    sizes, kept = [], 0
    for node, of_node in zip(nodes, saves, strict=True):
        # A job that is saving now has not ended, whatever the flag says.
        is_live = any(save["in_use"] for save in of_node)
        for save in of_node:
            name = save["path"].rpartition("/")[2]
            is_killed = save["state"] == "uncommitted" and not save["in_use"]
            if is_killed or (job_ended and not is_live):
                sizes.append(save["nbytes"])
                save["state"] = "deleted" if delete else "abandoned"
                node.remove([name] if delete else [])
            else:
                save["state"], kept = "kept", kept + save["nbytes"]
    _show(nodes, saves, as_json)
    for node in nodes if delete and job_ended else ():
        if not node.folders():
            node.delete()
    if as_json:
        return
    say_freed(sizes, delete=delete)
    if kept and job_ended:
        say(f"{size_text(kept)} belongs to a job that is saving right now.")
    elif kept:
        say(
            f"A job can resume from the other {size_text(kept)}. If none will, "
            "--job-ended frees that too."
        )


def _look(node: NodeFolder, folder: Folder) -> dict[str, Any]:
    assert folder.attempt
    held, manifest = node.look(folder)
    state = "damaged" if held.manifest_bytes else "uncommitted"
    if manifest:
        state = "complete" if held.is_complete else "committed"
    return {
        "path": str(node.location / folder.name),
        "run": node.run_path(),
        "state": "non-finite" if manifest and manifest.finite is False else state,
        "step": folder.attempt.step,
        "nbytes": held.nbytes,
        "ranks": held.ranks,
        "world_size": manifest.world_size if manifest else None,
        "time": iso_time(manifest.time) if manifest else None,
        "in_use": node.is_in_use(folder.name),
    }


def _show(
    nodes: list[NodeFolder], saves: list[list[dict[str, Any]]], as_json: bool
) -> None:
    if as_json:
        print_json([save for of_node in saves for save in of_node])
        return
    for node, of_node in zip(nodes, saves, strict=True):
        if node is not nodes[0]:
            say()
        run, durable = node.run_path(), step_text(node.last_durable())
        size = size_text(sum(save["nbytes"] for save in of_node))
        say(f"{node.location}: {size} of the local tier of {run}")
        if durable:
            say(f"That run had step {durable} when this node last saw it.")
        if of_node:
            print_table(_COLUMNS, [_row(save) for save in of_node])


def _row(save: dict[str, Any]) -> list[Any]:
    return [
        save["step"],
        save["state"],
        size_text(save["nbytes"]),
        f"{len(save['ranks'])} of {save['world_size'] or '?'}",
        save["time"] and local_time(save["time"]),
        save["path"].rpartition("/")[2],
    ]
