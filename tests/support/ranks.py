"""Runs a function on real gloo ranks, each in a fresh process."""

import faulthandler
import multiprocessing
import os
import pickle
import socket
import time
import traceback
from multiprocessing.connection import wait

# Ranks fork from a server that has only imported these, which saves seconds a launch.
multiprocessing.set_forkserver_preload(["tests.support.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(pipe, environment, timeout, function, args, kwargs):
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment)
    faulthandler.dump_traceback_later(timeout - 2)
    try:
        backend = environment.get("TEST_BACKEND", "gloo")
        if "RANK" in environment and backend:
            dist.init_process_group(backend)
        result = pickle.dumps((True, function(*args, **kwargs)))
        if dist.is_initialized():
            dist.barrier()  # so that no rank exits under another
    except BaseException:
        result = pickle.dumps((False, traceback.format_exc()))
    pipe.send_bytes(result)


def run_ranks(count, function, *args, timeout=120, **kwargs):
    """Return ``function(*args, **kwargs)`` from each of ``count`` new ranks.

    A ``count`` of 0 starts one process with no process group. ``function`` must be
    defined at the top of a module. An exception on any rank fails the test.
    """
    context = multiprocessing.get_context(os.environ.get("TEST_START", "forkserver"))
    port = free_port()
    processes, pipes = [], {}
    for rank in range(max(count, 1)):
        environment = dict(os.environ)
        if count:
            environment.update(
                RANK=str(rank),
                LOCAL_RANK=str(rank),
                WORLD_SIZE=str(count),
                LOCAL_WORLD_SIZE=str(count),
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(port),
            )
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(
            target=_rank_main,
            args=(theirs, environment, timeout, function, args, kwargs),
        )
        process.start()
        theirs.close()
        processes.append(process)
        pipes[ours] = rank
    results = [None] * len(processes)
    deadline = time.monotonic() + timeout
    try:
        while pipes:
            ready = wait(list(pipes), max(deadline - time.monotonic(), 0))
            assert ready, f"ranks {sorted(pipes.values())} did not finish in time"
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    passed, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    raise AssertionError(f"rank {rank} died") from None
                assert passed, f"rank {rank} failed:\n{results[rank]}"
        for process in processes:
            process.join(10)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results
