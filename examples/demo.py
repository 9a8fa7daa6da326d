"""Fine-tunes on two sharded ranks, kills the job, resumes it, and compares.

It runs finetune.py three times: through to the end, until SIGKILL, and from there on.
"""

import argparse
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from cpu_launch import STRATEGIES
from finetune import read_text
from safetensors.torch import load_file

from asyncckpt import CheckpointError, list_checkpoints

HERE = Path(__file__).parent
STEP = re.compile(r"step (\d+): loss (\S+)")
SAVED = re.compile(
    r"asyncckpt: Saved step (\d+): (.+?), stalled (.+?), durable in (.+?) \("
)


@dataclass
class Log:
    losses: dict[int, str] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    saves: list[tuple[str, ...]] = field(default_factory=list)
    text: list[str] = field(default_factory=list)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--strategy", choices=STRATEGIES, default="fsdp2")
    add("--data", type=Path, help="a text file (default: Python's language reference)")
    add("--url", help="a bucket or folder for the checkpoints, as in s3://bucket/demo")
    add(
        "--model",
        default="distilbert/distilgpt2",
        help="a name on the Hub, or a folder",
    )
    add("--steps", type=int, default=9)
    add("--save-every", type=int, default=3)
    args = parser.parse_args()
    if not 0 < args.save_every <= args.steps // 3:
        parser.error("--steps must be at least three times --save-every")
    return args


def train(args, checkpoints, output, *, kill=False):
    """Run finetune.py. With ``kill``, send SIGKILL at the first step after a commit."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *(
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ),
        *(HERE / "cpu_launch.py", "--strategy", args.strategy, HERE / "finetune.py"),
        *(
            f"--model={args.model}",
            f"--checkpoints={checkpoints}",
            f"--output={output}",
        ),
        *(f"--steps={args.steps}", f"--save-every={args.save_every}"),
        *([f"--data={args.data}"] if args.data else []),
    ]
    threads = str(max((os.cpu_count() or 2) // 2, 1))
    job = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env={"OMP_NUM_THREADS": threads, **os.environ},
    )
    log = Log()
    try:
        for line in job.stdout:
            log.text.append(line)
            if step := STEP.match(line):
                log.losses[int(step[1])] = step[2]
                log.times.append(time.monotonic())
            elif saved := SAVED.match(line):
                log.saves.append(saved.groups())
            if step or line.startswith("asyncckpt: "):
                print("   ", re.sub(r", (at|from) .*", "", line), end="", flush=True)
            if kill and step and log.saves and int(step[1]) < args.steps:
                print("    SIGKILL")
                return log
        if job.wait():
            raise SystemExit("".join(log.text) + "\nTraining failed: see above.")
    finally:
        kill_tree(job)
    if kill:
        raise SystemExit("The run ended before its first commit. Raise --steps.")
    return log


def kill_tree(job):
    if job.poll() is None:
        launcher = psutil.Process(job.pid)
        processes = [*launcher.children(recursive=True), launcher]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
    job.stdout.close()


def report(whole, killed, resumed, scratch):
    print("\nSaves")
    print(f"    {'step':>4}  {'size':>10}  {'durable in':>10}  training stalled")
    for step, size, stall, durable in killed.saves + resumed.saves:
        print(f"    {step:>4}  {size:>10}  {durable:>10}  {stall}")
    pace = (whole.times[-1] - whole.times[0]) / (len(whole.times) - 1)
    print(f"    A training step takes {pace:.1f} s here.")

    # The framework gathered these weights, and transformers wrote them.
    expected, found = (
        {
            name: t
            for file in folder.glob("*.safetensors")
            for name, t in load_file(file).items()
        }
        for folder in (scratch / "whole", scratch / "resumed")
    )
    unequal = [name for name in expected if not expected[name].equal(found[name])]
    steps = [s for s, loss in resumed.losses.items() if loss != whole.losses[s]]
    if unequal or steps or not expected or min(resumed.losses) == 1:
        raise SystemExit(
            f"The run did not resume exactly: it began at step {min(resumed.losses)}, "
            f"and {len(steps)} losses and {len(unequal)} tensors differ."
        )
    print(
        f"\nThe resumed run equals the uninterrupted one: all {len(resumed.losses)} "
        f"losses, and all {len(expected)} weight tensors bit for bit."
    )


def main():
    args = parse_arguments()
    read_text(args.data)  # fail now rather than on two ranks
    # In the working folder, since /tmp may be memory.
    with tempfile.TemporaryDirectory(prefix="demo-", dir=".") as folder:
        scratch = Path(folder).resolve()
        run = scratch / "checkpoints"
        if args.url:
            run = f"{args.url.rstrip('/')}/demo-{secrets.token_hex(4)}"
            try:
                list_checkpoints(run)
            except CheckpointError as error:
                raise SystemExit(str(error)) from None
        print(f"1. {args.model} under {args.strategy} on two ranks, uninterrupted")
        whole = train(args, scratch / "reference", scratch / "whole")
        print("2. The same again, killed on the way")
        killed = train(args, run, scratch / "resumed", kill=True)
        print("3. The same command once more")
        resumed = train(args, run, scratch / "resumed")
        report(whole, killed, resumed, scratch)
        if args.url:
            print(f"Its checkpoints stay in {run}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
