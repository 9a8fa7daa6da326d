"""Saves with DeepSpeed, then exports or resumes with its tools or with ours."""

from __future__ import annotations

import os
import sys
import time
from unittest import mock

import torch
import xxhash
from safetensors import safe_open

import asyncckpt
from benchmarks import meters
from benchmarks.job import build
from benchmarks.spec import Samples, Spec

TAG, UNIVERSAL = "global_step1", "universal"


def save(spec: Spec) -> Samples:
    job = build(spec)
    job.step()
    job.model.save_checkpoint(spec.url)
    return {"bytes": [job.state_bytes()]}


def export(spec: Spec) -> Samples:
    """The work alone, in a process that has made its imports."""
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    ours, target = asyncckpt.export, f"{spec.url}/exported"
    _prepare_cache(spec)
    memory, start = meters.PeakMemory(), time.perf_counter()
    if spec.contender == "asyncckpt":
        ours(f"{spec.url}/{TAG}", target, dtype="float32")
    else:
        convert_zero_checkpoint_to_fp32_state_dict(
            spec.url, target, safe_serialization=True
        )
    seconds, peak = time.perf_counter() - start, memory.extra_bytes()
    digest = xxhash.xxh32()
    with safe_open(f"{target}/model.safetensors", "pt") as file:
        for name in sorted({*file.keys()} - {"lm_head.weight"}):  # which is tied
            digest.update(file.get_tensor(name).numpy().data)
    meters.remove(target)
    return {"seconds": [seconds], "peak": [peak], "fingerprint": [digest.intdigest()]}


def convert(spec: Spec) -> Samples:
    from deepspeed.checkpoint import ds_to_universal

    source, target = f"{spec.url}/{TAG}", f"{spec.url}/{UNIVERSAL}"
    meters.remove(target)
    _prepare_cache(spec)
    arguments = ["", "--input_folder", source, "--output_folder", target]
    with mock.patch.object(sys, "argv", arguments):
        options = ds_to_universal.parse_arguments()
    torch.multiprocessing.set_start_method("fork", force=True)  # as from a shell
    start = time.perf_counter()
    ds_to_universal.main(options)
    return {"seconds": [time.perf_counter() - start]}


def resume(spec: Spec) -> Samples:
    """DeepSpeed loads what `convert` has just written, so from the page cache."""
    job = build(spec, seed=1)
    checkpointer = asyncckpt.AsyncCheckpointer(job.source, f"{spec.url}/run")
    is_ours = spec.contender == "asyncckpt"
    if is_ours and os.environ["RANK"] == "0":
        _prepare_cache(spec)
    job.meet()
    start = time.perf_counter()
    if is_ours:
        checkpointer.load(f"{spec.url}/{TAG}")
    else:
        job.model._config.load_universal_checkpoint = True
        job.model.load_checkpoint(spec.url, UNIVERSAL)
    seconds = time.perf_counter() - start
    return {"seconds": [seconds], "fingerprint": [job.fingerprint()]}


def _prepare_cache(spec: Spec) -> None:
    if spec.data == "cold":
        meters.evict(f"{spec.url}/{TAG}")
