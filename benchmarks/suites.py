"""Which trials make up the benchmark, and the loop that runs them in turn."""

from __future__ import annotations

import os
import secrets
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import kills, meters, nodes
from benchmarks.contenders import label
from benchmarks.launch import Launcher
from benchmarks.spec import BUCKET_BYTES_PER_SECOND, GIB, CannotRun, Samples, Spec

_OURS = "floor asyncckpt overlap window"
_PEERS = "dcp-tuned dcp-process torch-checkpointing torchsnapshot save_state"
_ON_S3 = "obstore asyncckpt dcp-tuned dcp-process s3torchconnector torchsnapshot"
_TRAINING = {
    "fsdp2": "dcp dcp-tuned dcp-process torch-checkpointing save_state",
    "zero3": "deepspeed",
}
_SCHEDULED = "budget-control budget budget-throttled fixed-throttled"
# In GiB. Only short steps give enough comparisons to see through a machine's noise.
_TRAINING_SIZE, _BUDGET_SIZE, _FAILURES_SIZE = 0.1, 0.03, 0.2
_DEVICE_SECONDS = 0.1
_UPLOADS_BETWEEN_KILLS = 7  # the mean time between kills, in uploads of a checkpoint
# The ranks' figures that add up. Of the others, the slowest rank's counts.
_SUMMED = ("bytes", "tensors", "cpu", "first_cpu", "memory", "disk_read")


def _each(names: str, spec: Spec, **changes: Any) -> list[Spec]:
    return [replace(spec, contender=name, **changes) for name in names.split()]


def _state(base: Spec, options: Namespace) -> list[Spec]:
    base = replace(base, restart=True)
    # DeepSpeed saves only its own engine. The bytes are the same.
    engines = _each("deepspeed decoupled", base, strategy="zero3")
    return _each(f"{_OURS} dcp {_PEERS}", base) + engines


def _sharded(strategy: str, names: str) -> Callable[[Spec, Namespace], list[Spec]]:
    return lambda base, _: _each(
        names, base, strategy=strategy, ranks=max(base.ranks, 2)
    )


def _small(base: Spec, options: Namespace) -> list[Spec]:
    base = replace(base, strategy="plain", ranks=1, tensors=options.tensors)
    return _each("floor asyncckpt dcp-tuned", base)


def _many(base: Spec, options: Namespace) -> list[Spec]:
    base = replace(base, strategy="plain", ranks=1, tensors=3 * options.tensors)
    return _each("floor asyncckpt", base)


def _tenfold(base: Spec, options: Namespace) -> list[Spec]:
    size = (base.size or 1.39) * 0.3
    small, large = (_each("floor asyncckpt", base, size=n * size) for n in (1, 10))
    return small + large


def _s3(base: Spec, options: Namespace) -> list[Spec]:
    return _each(_ON_S3, base, busy=True)


def _lora(base: Spec, options: Namespace) -> list[Spec]:
    base = replace(base, trial="saving.count_bytes_sent", lora=True)
    return _each("asyncckpt", base)


def _resume(base: Spec, options: Namespace) -> list[Spec]:
    spec = Spec("resume.resume", "", "", samples=options.samples)
    return _each("asyncckpt skip_first_batches", spec)


def _training(strategy: str) -> Callable[[Spec, Namespace], list[Spec]]:
    def specs(base: Spec, options: Namespace) -> list[Spec]:
        return _each(
            f"control asyncckpt overlap {_TRAINING[strategy]}",
            _trained(base, options, strategy, _TRAINING_SIZE),
            trial="training.train",
            intervals=tuple(options.intervals),
        )

    return specs


def _budget(base: Spec, options: Namespace) -> list[Spec]:
    base = _trained(base, options, "fsdp2", _BUDGET_SIZE)
    return _each(_SCHEDULED, base, trial="budget.train")


def _local(base: Spec, options: Namespace) -> list[Spec]:
    base = _on_nodes(base, options.tier)
    specs = _each("local-floor sending-floor local bucket", base)
    return specs + _each("dlrover" if find_spec("dlrover") else "", base)


def _local_disk(base: Spec, options: Namespace) -> list[Spec]:
    return _each("local-floor sending-floor local", _on_nodes(base, options.out))


def _on_nodes(base: Spec, folder: Path) -> Spec:
    ranks, tier = max(base.ranks, 2), str(folder.absolute())
    return replace(base, trial="local.save", strategy="fsdp2", ranks=ranks, tier=tier)


def _failures(
    device_seconds: float, to_bucket: tuple[float, ...], to_tier: tuple[float, ...]
) -> Callable[[Spec, Namespace], list[Spec]]:
    """The intervals are multiples of the time that the bucket takes for one save."""

    def specs(base: Spec, options: Namespace) -> list[Spec]:
        base = _trained(_on_nodes(base, options.tier), options, "fsdp2", _FAILURES_SIZE)
        upload = base.size * GIB / BUCKET_BYTES_PER_SECOND
        base = replace(
            base,
            trial="failures.live",
            kills=options.kills,
            seconds=options.between_kills or round(_UPLOADS_BETWEEN_KILLS * upload, 1),
            device_seconds=device_seconds,
        )
        # Behind a tier, the bucket gets about one save between two failures.
        tier = replace(base, contender="local", every=base.seconds)
        alone = replace(base, contender="bucket")
        return [
            *(replace(alone, every=float(f"{n * upload:.2g}")) for n in to_bucket),
            *(replace(tier, local_every=float(f"{n * upload:.2g}")) for n in to_tier),
            replace(tier, local_every="2%"),
        ]

    return specs


def _trained(base: Spec, options: Namespace, strategy: str, size: float) -> Spec:
    return replace(
        base,
        size=base.size or size,
        strategy=strategy,
        ranks=max(base.ranks, 2),
        data=options.data,
        seconds=options.seconds,
        batch=(options.batch_size, options.context),
    )


SUITES = {
    "state": _state,
    "fsdp2": _sharded("fsdp2", f"{_OURS} {_PEERS}"),
    "zero3": _sharded("zero3", f"{_OURS} deepspeed decoupled"),
    "pipeline": _sharded("pipeline", "floor asyncckpt stateful dcp-tuned"),
    "small": _small,
    "many": _many,
    "tenfold": _tenfold,
    "s3": _s3,
    "s3-tls": _s3,
    "lora": _lora,
    "resume": _resume,
    "train-fsdp2": _training("fsdp2"),
    "train-zero3": _training("zero3"),
    "budget": _budget,
    "local": _local,
    "local-disk": _local_disk,
    "failures": _failures(0, (0.5, 1.25, 2), (1,)),
    "failures-idle": _failures(_DEVICE_SECONDS, (0.5, 1.25), (0.25,)),
}
_NEED_A_BUCKET = ("s3", "s3-tls", "lora")


def run(name: str, options: Namespace, launcher: Launcher) -> Iterator[dict[str, Any]]:
    """Yield each trial's record. Every round has all contenders, in a new order."""
    base = Spec(
        "saving.save_and_load",
        "",
        "",
        size=options.size,
        model=options.model,
        strategy="plain" if options.ranks == 1 else "fsdp2",
        ranks=options.ranks,
        device=options.device,
        saves=options.saves,
    )
    specs = SUITES[name](base, options)
    specs = [s for s in specs if not options.only or s.contender in options.only]
    if options.baseline:
        other = {"contender": "baseline", "checkout": str(options.baseline)}
        specs += [replace(s, **other) for s in specs if s.contender == "asyncckpt"]
    failed: set[Spec] = set()
    with ExitStack() as stack:
        try:
            root = stack.enter_context(_root(name, options.url))
        except CannotRun as error:
            print(f"{name}: not run: {error}", flush=True)
            return
        for number in range(options.rounds):
            shift = number * len(specs) // options.rounds
            for spec in specs[shift:] + specs[:shift]:
                if spec not in failed:
                    record = _trial(name, spec, root, launcher)
                    if "error" in record:
                        failed.add(spec)
                    yield record


def _trial(suite: str, spec: Spec, root: str, launcher: Launcher) -> dict[str, Any]:
    record: dict[str, Any] = {"spec": _changed(spec)}
    name = f"asyncckpt-bench-{secrets.token_hex(6)}"
    tier = spec.tier and f"{spec.tier}/{name}-nodes"
    spec = replace(spec, url=f"{root}/{name}", tier=tier)
    start = time.monotonic()
    try:
        record["samples"] = (kills.run if spec.kills else _samples)(spec, launcher)
    except CannotRun as error:
        record["error"] = str(error)
    finally:
        meters.remove(spec.url)
        if tier:
            nodes.clean_up(spec)
    outcome = record.get("error") or f"{time.monotonic() - start:.0f} s"
    print(f"{suite}: {label(spec.contender)}: {outcome}", flush=True)
    return record


def _samples(spec: Spec, launcher: Launcher) -> Samples:
    ranks = launcher.run(spec)
    for restart in _restarts(spec):
        for before, after in zip(ranks, launcher.run(restart), strict=True):
            if before["fingerprint"] != after.pop("fingerprint"):
                raise CannotRun("its load did not restore a new job's state")
            for figure, values in after.items():
                before.setdefault(figure, []).extend(values)
    return _combine(ranks)


def _restarts(spec: Spec) -> Iterator[Spec]:
    """The new jobs that load what a trial has saved."""
    if spec.restart:
        yield replace(spec, trial="saving.restart")
    resume = replace(spec, trial="local.resume")
    if spec.contender == "bucket":
        yield resume
    if spec.contender in ("local-floor", "local"):
        yield from [resume] * spec.saves
        for _ in range(spec.saves):
            nodes.lose(spec, spec.ranks - 1)
            yield replace(resume, is_node_lost=True)


def _changed(spec: Spec) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    defaults = asdict(Spec("", "", ""))
    return {k: v for k, v in asdict(spec).items() if v != defaults[k]}


def _combine(ranks: list[Samples]) -> Samples:
    combined = {}
    for figure in sorted(ranks[0].keys() - {"fingerprint"}):
        merge = sum if figure in _SUMMED else max
        columns = zip(*(rank[figure] for rank in ranks if figure in rank), strict=True)
        combined[figure] = [round(merge(column), 5) for column in columns]
    return combined


@contextmanager
def _root(suite: str, url: str) -> Iterator[str]:
    """The user's folder or bucket; or, where a suite needs a bucket, a local MinIO."""
    if suite not in _NEED_A_BUCKET or not meters.is_local(url):
        yield os.path.abspath(url) if meters.is_local(url) else url.rstrip("/")
        return
    from tests.support import servers

    if not servers.find_minio():
        raise CannotRun("it needs minio on PATH, or --url s3://bucket/prefix")
    with servers.minio_server(tls=suite == "s3-tls") as server:
        settings = {
            "AWS_ENDPOINT_URL": server.options["endpoint_url"],
            "AWS_ENDPOINT_URL_S3": server.options["endpoint_url"],
            "AWS_ACCESS_KEY_ID": servers.KEY,
            "AWS_SECRET_ACCESS_KEY": servers.SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        if server.certificates:
            authority = str(server.certificates / "ca.pem")
            settings |= {"AWS_CA_BUNDLE": authority, "SSL_CERT_FILE": authority}
        before = dict(os.environ)
        os.environ.update(settings)
        os.environ.pop("AWS_SESSION_TOKEN", None)
        try:
            yield f"s3://{servers.BUCKET}"
        finally:
            os.environ.clear()
            os.environ.update(before)
