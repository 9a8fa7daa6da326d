"""Mends what DCP does to Python values, by a look at the live ones. Pure."""

from __future__ import annotations

from typing import Any

from asyncckpt.load.sources.state_dicts import leaves

# Attributes that torch's schedulers have gained or lost in some version.
_BY_VERSION = ("verbose", "default_min_lr", "anneal_func", "scale_fn")


def overlaid(live: Any, saved: Any) -> Any:
    """Return ``saved`` with the keys and the empty containers that ``live`` has.

    DCP turns every key into text and drops empty dicts, which its own load hides.
    """
    if isinstance(live, list) and isinstance(saved, list) and len(live) == len(saved):
        return list(map(overlaid, live, saved))
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return saved
    keys = {str(key): key for key in live if key not in saved}
    result = live.copy() if type(saved) is dict else saved.copy()
    result.clear()
    for key, value in saved.items():
        key = keys.get(key, key)
        result[key] = overlaid(live[key], value) if key in live else value
    for key, value in live.items():
        if key not in result and not [*leaves(value)]:
            result[key] = value
    return result


def unlike_scheduler(live: Any, saved: Any) -> list[str]:
    """Return the settings that only one has. ``load_state_dict`` checks none."""
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return []
    keys = map(str, live.keys() ^ saved.keys())
    found = sorted(k for k in keys if not (k.startswith("_") or k in _BY_VERSION))
    ours, theirs = live.get("_schedulers"), saved.get("_schedulers")
    if isinstance(ours, list) and isinstance(theirs, list):
        if len(ours) != len(theirs):
            return [*found, f"{len(theirs)} schedulers in it"]
        found += [
            k
            for pair in zip(ours, theirs, strict=True)
            for k in unlike_scheduler(*pair)
        ]
    return found
