"""Feeds our readers seeded bad input, in a process with little memory and time.

    python -m tests.foreign.fuzzing TARGET FOLDER SEED ROUNDS

prints how often each outcome came about. Any but a value or one of our errors fails it.
FOLDER holds the good files to start from.
"""

import faulthandler
import io
import json
import pickle
import pickletools
import random
import resource
import signal
import struct
import subprocess
import sys
import traceback
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil

from asyncckpt.errors import (
    DamagedCheckpointError,
    NewerFormatError,
    UnsupportedStateError,
)
from asyncckpt.load.sources.archives import Archive, small_bytes
from asyncckpt.load.sources.contents import WholeTensor
from asyncckpt.load.sources.files import Blob
from asyncckpt.load.sources.unpickle import unpickle
from asyncckpt.storage import Location, Storage

REFUSALS = DamagedCheckpointError, NewerFormatError, UnsupportedStateError
SPARE_BYTES = 1 << 30
SECONDS_PER_ROUND = 20
EDGES = [0, 1, 2, 3, 63, 64, 255, 256, 65535, *(2**n - 1 for n in (31, 32, 63, 64))]


def run(module, *args):
    """Run a fuzzer in a process of its own, and return its counts."""
    command = [sys.executable, "-m", module, *map(str, args)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr[-20_000:]
    print(done.stdout)
    return Counter(json.loads(done.stdout.splitlines()[-1]))


def limit_memory():
    most = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


def fuzz(attempt, seed, rounds, refusals=REFUSALS):
    """Call ``attempt`` with a generator for each round. It may name its outcome."""
    limit_memory()
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # which then ends the process
    counts, failures = Counter(), {}
    for number in range(seed, seed + rounds):
        signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_ROUND)
        try:
            counts[attempt(random.Random(number)) or "value"] += 1
        except refusals as error:
            counts[type(error).__name__] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            text = traceback.format_exc(limit=-4)[-1500:]
            failures.setdefault(place, f"With the seed {number}: {text}")
    if failures:
        sys.exit("\n".join(failures.values()))
    print(json.dumps(counts))


def mutate(data, rng, *, keep_length=False):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        if not data:
            break
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        length, before = rng.choice([1, 2, 4, 8, 40]), len(data)
        match rng.randrange(8):
            case 0 | 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at] = ord(rng.choice(pickletools.opcodes).code)
            case 3:
                edge = rng.choice(EDGES).to_bytes(8, "little")[:length]
                data[at : at + len(edge)] = edge
            case 4:
                data[at : at + length] = data[other : other + length]
            case 5:
                data[at:at] = data[other : other + length] * rng.choice([1, 1, 200])
            case 6:
                del data[at : at + length]
            case 7:
                del data[at:]
        if keep_length:
            data = data[:before].ljust(before, b"\0")
    return bytes(data)


def swap_opcodes(data, rng):
    """Replace a few whole opcodes with others, which mostly leaves a valid pickle."""
    starts = [at for _, _, at in pickletools.genops(data)]
    parts = [data[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    values = [n for n, part in enumerate(parts) if part[0] in b"KMJGNXhj\x8c\x88\x89)"]
    wholes = [n for n, part in enumerate(parts) if part[0] in b"Rabestu\x85\x86\x87"]
    for _ in range(rng.choice([1, 1, 2, 4])):
        other = rng.choice([parts[rng.choice(values)], constant(rng)])
        at = rng.choice(values)
        if rng.random() < 0.3:  # Drop a value that is whole, and put that in its place.
            parts[rng.choice(wholes)] += b"0" + other
        elif parts[at][0] in b"KM" and rng.random() < 0.5:
            number = int.from_bytes(parts[at][1:3], "little") + rng.choice([-1, 1, 2])
            parts[at] = b"J" + struct.pack("<i", number)
        else:
            parts[at] = other
    return b"".join(parts)


def constant(rng):
    value = rng.choice(
        [
            *(rng.choice(EDGES), rng.randrange(-2, 9), 10**400, 0.5, float("nan")),
            *(None, True, "", "0", "storage", "latin1", "f4", "U1", "<", "C", "../x"),
            *(b"", b"abcd", (), (1,), (2, 2), (0, 2**40), [], [[]], {}, {"a": 1}),
        ]
    )
    return pickletools.optimize(pickle.dumps(value, 3))[2:-1]


GLOBALS = """
    torch.Size torch.Tensor torch.FloatStorage torch.float32 torch.UntypedStorage
    torch._utils._rebuild_tensor torch._utils._rebuild_tensor_v2 os.system
    torch._utils._rebuild_tensor_v3 torch._utils._rebuild_parameter _codecs.encode
    torch._tensor._rebuild_from_type_v2 collections.OrderedDict collections.Counter
    collections.defaultdict collections.deque builtins.set builtins.frozenset
    builtins.bytearray builtins.complex numpy.dtype numpy.ndarray
    numpy._core.multiarray._reconstruct numpy.core.multiarray.scalar
    numpy._core.numeric._frombuffer
""".split()  # noqa: SIM905


def expression(rng, depth=0):
    """Return opcodes that leave one value, if they make any sense."""

    def some(count):
        return b"".join(expression(rng, depth + 1) for _ in range(count))

    def named():
        return b"c%s\n%s\n" % tuple(rng.choice(GLOBALS).encode().rsplit(b".", 1))

    count = rng.randrange(4)
    match rng.randrange(14) if depth < 4 else 0:
        case 1:
            code = b"h" + bytes([rng.randrange(4)])
        case 2:
            code = b"(" + some(count) + rng.choice([b"t", b"l", b"\x91", b"o"])
        case 3 | 4 | 5:
            code = named() + b"(" + some(count) + b"t" + rng.choice([b"R", b"\x81"])
        case 6:
            code = some(2) + rng.choice([b"b", b"a", b"R", b"\x86", b"0"])
        case 7:
            code = rng.choice([b"}\x94", some(1)]) + b"(" + some(2 * count) + b"u"
        case 8:
            code = rng.choice([b"]\x94", some(1)]) + b"(" + some(count) + b"e"
        case 9:
            code = b"\x8f(" + some(count) + b"\x90"
        case 10:
            twice = rng.choice([b"2\x86", b"\x85", b"Q"])
            code = some(1) + twice * rng.choice([1, 1, 1, 3, 9])
        case 11 if rng.random() < 0.1:
            code = some(1) + b"\x85" * 150
        case 11:
            code = named()
        case _:
            code = constant(rng)
    return code + rng.choice([b"", b"\x94"])


def generated(rng):
    if rng.random() < 0.1:
        codes = rng.choices(pickletools.opcodes, k=rng.randrange(30))
        return b"".join(
            each.code.encode("latin1") + (rng.randbytes(4) if each.arg else b"")
            for each in codes
        )
    return b"\x80\x04N\x940" + expression(rng) + b"."


def with_pickle(archive, change):
    """Return the archive with another pickle, and with the right CRCs."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(
                zipfile.ZipInfo(name), change(data) if name.endswith(".pkl") else data
            )
    return out.getvalue()


def with_pickle_in_place(archive, rng):
    """Change the pickle and mend its CRC, but leave torch's layout as it is."""
    with zipfile.ZipFile(io.BytesIO(archive)) as members:
        old = members.read(members.namelist()[0])
    new = mutate(old, rng, keep_length=True)
    old_crc, new_crc = (struct.pack("<I", zlib.crc32(data)) for data in (old, new))
    return archive.replace(old, new, 1).replace(old_crc, new_crc)


def tensors_in(storage, value):
    """Walk a value as a reader would, and return it with its tensors' bytes."""
    if isinstance(value, WholeTensor):
        return value.dtype, value.shape, small_bytes(storage, value)
    if isinstance(value, dict):
        return [(repr(key), tensors_in(storage, each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [tensors_in(storage, each) for each in value]
    return repr(value)


def main(target, folder, seed, rounds):
    files = [path.read_bytes() for path in sorted(Path(folder).iterdir())]
    zips = [data for data in files if data.startswith(b"PK")]
    storage = Storage(Location.parse(folder))

    def read(data):
        def read_blobs(_, blobs):  # A real read starts a thread, and takes far longer.
            assert all(0 <= blob.at <= len(data) - blob.size for blob in blobs)
            return [data[blob.at : blob.at + blob.size] for blob in blobs]

        with mock.patch(f"{Archive.__module__}.read_blobs", read_blobs):
            return tensors_in(storage, Archive(storage, Blob("x", 0, len(data))).value)

    def streams(rng):
        repr(unpickle(generated(rng), "fuzzed", lambda _, size: Blob("x", 0, size)))

    def pickles(rng):
        change = rng.choice([mutate, swap_opcodes])
        repr(unpickle(change(rng.choice(files), rng), "fuzzed"))

    def mended(rng):
        archive = rng.choice(zips)
        if change := rng.choice([None, mutate, swap_opcodes, swap_opcodes]):
            read(with_pickle(archive, lambda data: change(data, rng)))
        else:
            read(with_pickle_in_place(archive, rng))

    def archives(rng):
        good = rng.choice(files)
        keep = rng.choice([0, 0, max(len(good) - 700, 0)])  # to aim at the directory
        bad = good[:keep] + mutate(good[keep:], rng, keep_length=rng.random() < 0.7)
        value = read(bad)
        if good in expected:
            assert value == expected[good], "damage went unnoticed"

    expected = {data: read(data) for data in zips}
    targets = {f.__name__: f for f in (streams, pickles, mended, archives)}
    fuzz(targets[target], int(seed), int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
