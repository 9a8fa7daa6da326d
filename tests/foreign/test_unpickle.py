"""The unpickler reads what pickle reads, runs none of it, and bounds what it costs."""

import argparse
import copyreg
import dataclasses
import enum
import io
import os
import pickle
import struct
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from asyncckpt.errors import DamagedCheckpointError, NewerFormatError
from asyncckpt.format import limits
from asyncckpt.load.sources import pickle_limits
from asyncckpt.load.sources.archives import Archive
from asyncckpt.load.sources.files import Files
from asyncckpt.load.sources.unpickle import Record, unpickle
from asyncckpt.storage import Location, Storage
from tests.foreign import fuzzing

PROTOCOLS = range(6)


def again(value, protocol=4):
    return unpickle(pickle.dumps(value, protocol), "it")


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**300), 2**300),
    st.floats(allow_nan=False),
    st.text(st.characters()),
    st.binary(),
    st.complex_numbers(allow_nan=False),
)
keys = atoms | st.tuples(atoms, atoms) | st.frozensets(atoms, max_size=3)
values = st.recursive(
    atoms | st.binary().map(bytearray) | st.sets(keys, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(deque),
        inner.map(lambda shared: [shared, shared]),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(OrderedDict),
    ),
    max_leaves=12,
)


@given(values)
def test_plain_values_come_back_in_every_protocol(value):
    for protocol in PROTOCOLS:
        found = again(value, protocol)
        assert found == value
        assert type(found) is type(value)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_collections_keep_their_kind(protocol):
    value = [
        Counter({30: 1, 80: 2}),
        defaultdict(list, a=[1]),
        defaultdict(None, a=1),
        deque([1, 2], maxlen=5),
        {n: str(n) for n in range(3000)},
        [True, False, 1, 0, "\ud800", "x" * 70_000, b"\xff" * 300, -0.0],
    ]
    assert repr(again(value, protocol)) == repr(value)


def test_a_state_dict_keeps_its_modules_versions():
    state = OrderedDict(a=1)
    state._metadata, state.other = OrderedDict({"": {"version": 2}}), 1
    assert vars(again(state)) == {"_metadata": state._metadata}


ARRAYS = [
    *(np.arange(6).astype(code) for code in "?bBhHiIlLefdFD"),
    np.arange(6, dtype=">i4"),
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.arange(24).reshape(2, 3, 4)[:, ::2],
    np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    np.zeros((0, 3)),
    np.array(2.5),
    np.array(["a", "bc€"]),
    np.array([b"a", b"bc"]),
    np.float32(1.5),
    np.float64(1.5),
    np.int64(-3),
    np.bool_(False),
    np.str_("ab"),
]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("core", [b"numpy._core", b"numpy.core"])
def test_numpy_values_are_real(protocol, core):
    data = pickle.dumps([ARRAYS, ARRAYS[0], np.dtype("f2")], protocol)
    for module in (b".multiarray", b".numeric"):
        old, new = b"numpy._core" + module, core + module
        data = data.replace(bytes([len(old)]) + old, bytes([len(new)]) + new)
        data = data.replace(old, new)
    found, shared, dtype = unpickle(data, "it")
    assert shared is found[0]
    assert dtype == np.float16
    for ours, theirs in zip(found, ARRAYS, strict=True):
        assert type(ours) is type(theirs)
        assert ours.dtype == theirs.dtype.newbyteorder("=")
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_values_of_other_types_stay_records(protocol):
    for array in (np.array([{}]), np.zeros(2, "i4,O"), np.zeros(2, "i4,f4")):
        assert type(again(array, protocol)) is Record


class Stage(enum.IntEnum):
    TWO = 2


@dataclasses.dataclass(slots=True)
class Slotted:
    a: int


class Mapped(dict):
    pass


class Listed(list):
    pass


class Keyed:
    def __getnewargs_ex__(self):
        return (1,), {"b": 2}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_other_objects_become_records(protocol):
    loop = argparse.Namespace(size=torch.Size([2, 3]))
    loop.me = [loop]
    objects = [loop, Stage.TWO, Slotted(1), Mapped(a=1), Listed([1]), torch.bfloat16]
    space, stage, slotted, mapped, listed, dtype = again(objects, protocol)
    assert (space.name, repr(space)) == (
        "argparse.Namespace",
        "Record('argparse.Namespace')",
    )
    assert space.fields == {"size": (2, 3), "me": [space]}
    assert (stage.name, stage.args) == (f"{__name__}.Stage", (2,))
    assert slotted.fields == {"a": 1}
    assert (mapped.items, listed.appended) == ({"a": 1}, [1])
    assert dtype.name == "torch.bfloat16"
    assert again(Keyed()).args == ((1,), {"b": 2})


def test_pickles_share_nothing():
    unpickle(b"ctorch\nfloat32\n}(K\x01K\x02ub.", "it")
    assert again(torch.float32).state is None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_metadata_has_all_its_fields(tmp_path):
    dcp.save({"a": {"w": torch.ones(2, 3), "n": 1}}, checkpoint_id=tmp_path)
    data = (tmp_path / ".metadata").read_bytes()
    ours, theirs = unpickle(data, "it").fields, pickle.loads(data)
    assert ours["planner_data"] == theirs.planner_data
    (chunk,) = ours["state_dict_metadata"]["a.w"].fields["chunks"]
    assert chunk.fields == {"offsets": (0, 0), "sizes": (2, 3)}
    assert {
        k.fields["fqn"]: v.fields["offset"] for k, v in ours["storage_data"].items()
    } == {k.fqn: v.offset for k, v in theirs.storage_data.items()}


# Each of these pickles makes the folder "marker" if its code is run.
class Made:
    def __new__(cls, *args, **kwargs):
        if args or kwargs:
            os.mkdir("marker")
        return super().__new__(cls)

    def __setstate__(self, state):
        os.mkdir("marker")

    def __setitem__(self, key, value):
        os.mkdir("marker")

    def append(self, value):
        os.mkdir("marker")


class Reduced:
    def __reduce__(self):
        return os.mkdir, ("marker",)


MKDIR, MARKER = b"cos\nmkdir\n", b"X\x06\0\0\0marker"
CALL, MADE = MKDIR + MARKER + b"\x85R", b"c%s\nMade\n" % __name__.encode()
INNER = b"B" + struct.pack("<I", len(CALL) + 1) + CALL + b"."
CODE = {
    "REDUCE": CALL,
    "NEWOBJ": MADE + MARKER + b"\x85\x81",
    "NEWOBJ_EX": MADE + b")}" + MARKER + b"Ns\x92",
    "BUILD": MADE + b")\x81}b",
    "SETITEM": MADE + b")\x81NNs",
    "APPEND": MADE + b")\x81Na",
    "INST": b"(" + MARKER + b"ios\nmkdir\n",
    "OBJ": b"(" + MKDIR + MARKER + b"o",
    "STACK_GLOBAL": b"\x8c\x02os\x8c\x05mkdir\x93" + MARKER + b"\x85R",
    "a dotted name": b"\x80\x04ctorch\nserialization.os.mkdir\n" + MARKER + b"\x85R",
    "EXT1": b"\x82\xf0" + MARKER + b"\x85R",
    "an import": b"cmakes_a_marker\nvalue\n",
    "a persistent id": b"(\x8c\x07storagectorch\nFloatStorage\n\x8c\x010\x8c\x03cpu"
    + (CALL + b"0K\x01tQ"),
    "an object array": pickle.dumps(np.array([Reduced()]), 2)[:-1],
    "a pickle in a pickle": b"cpickle\nloads\n" + INNER + b"\x85R",
    "a tensor's function": b"ctorch._tensor\n_rebuild_from_type_v2\n("
    + (MKDIR + b"ctorch\nTensor\n" + MARKER + b"\x85}tR"),
    "a default factory": b"coperator\ngetitem\nccollections\ndefaultdict\n"
    + (b"cfunctools\npartial\n" + MKDIR + MARKER + b"\x86R\x85RN\x86R"),
}


@pytest.mark.parametrize("name", CODE)
def test_no_code_runs(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("makes_a_marker.py").write_text("import os\nvalue = os.mkdir('marker')")
    request.addfinalizer(lambda: sys.modules.pop("makes_a_marker", None))
    copyreg.add_extension("os", "mkdir", 0xF0)
    request.addfinalizer(lambda: copyreg.remove_extension("os", "mkdir", 0xF0))
    data, good = b"\x80\x02" + CODE[name] + b".", io.BytesIO()
    torch.save(torch.ones(1), good)
    Path("a.pt").write_bytes(fuzzing.with_pickle(good.getvalue(), lambda _: data))

    storage = Storage(Location.parse(tmp_path))
    assert type(unpickle(data, "it")) is Record
    assert type(Archive(storage, Files(storage).blob("a.pt")).value) is Record
    assert not Path("marker").exists()
    assert "makes_a_marker" not in sys.modules

    try:  # noqa: SIM105
        torch.load("a.pt", weights_only=False)
    except AttributeError:  # The code has run, but what it returned is no tensor.
        pass
    assert Path("marker").exists()


def nested(depth):
    return b"]" * depth + b"a" * (depth - 1) + b"."


DAG = b")" + b"2\x86" * 40
BOMBS = {
    "a DAG": (DAG + b".", "over the limit"),
    "a DAG in a record": (b"ca\nb\n)R" + DAG + b"b.", "over the limit"),
    "a DAG as a key": (b"}" + DAG + b"Ns.", "in one key"),
    "a DAG in a set": (b"\x8f(" + DAG + b"\x90.", "in one key"),
    "a DAG in a set's call": (b"cbuiltins\nset\n]" + DAG + b"a\x85R.", "in one key"),
    "a deep key": (b"})" + b"\x85" * 300_000 + b"Ns.", "in one key"),
    "a cycle": (b"]2a.", "holds itself"),
    "a cycle of dicts": (b"}\x94Nh\0s.", "holds itself"),
    "a cycle in _metadata": (
        b"ccollections\nOrderedDict\n)R}\x8c\x09_metadata}\x94Nh\0ssb.",
        "holds itself",
    ),
    "deep lists": (nested(300_000), "nests deeper"),
    "deep tuples": (b")" + b"\x85" * 300_000 + b".", "nests deeper"),
    "deep records": (b"N" + b"Q" * 300_000 + b"\xff.", "unknown opcode"),
    "marks": (b"(" * 300_000, "nests too deeply"),
    "a memo index": (b"Nr\xff\xff\xff\x7f.", "out of order"),
    "a length of bytes": (b"\x8e" + struct.pack("<Q", 1 << 40) + b".", "cut short"),
    "a length of a bytearray": (b"\x96" + struct.pack("<Q", 1 << 40), "cut short"),
    "a length of text": (b"X\xff\xff\xff\x7f.", "cut short"),
    "a huge number": (pickle.dumps(1 << 100_000), "a number of over"),
    "a huge number as text": (b"L" + b"9" * 4000 + b"\n.", "a number of over"),
    "one string, often": (pickle.dumps(["x" * 60_000] * 5000), "256 MiB"),
    "one array, often": (pickle.dumps([np.zeros(8000)] * 5000), "256 MiB"),
    "copies": (
        b"cbuiltins\nbytearray\n\x94B\0\0\x10\0"
        + bytes(1 << 20)
        + (b"\x85\x94" + b"h\0h\x01R0" * 5000),
        "over the limit of 256 MiB",
    ),
}


def test_no_pickle_takes_much_memory_or_ends_the_process(tmp_path):
    for name, (data, _) in BOMBS.items():
        (tmp_path / name).write_bytes(data)
    program = """if True:
        import pathlib, sys
        from tests.foreign import fuzzing
        fuzzing.limit_memory()
        for name in sys.argv[2:]:
            try:
                fuzzing.unpickle(pathlib.Path(sys.argv[1], name).read_bytes(), "it")
                print("a value")
            except fuzzing.DamagedCheckpointError as error:
                print(error)
    """
    command = [sys.executable, "-c", program, tmp_path, *BOMBS]
    lines = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    for (name, (_, problem)), line in zip(
        BOMBS.items(), lines.splitlines(), strict=True
    ):
        assert problem in line, name


def test_the_limit_on_nesting_is_exact():
    assert unpickle(nested(limits.MAX_DEPTH), "it")
    with pytest.raises(DamagedCheckpointError, match="nests deeper than 100"):
        unpickle(nested(limits.MAX_DEPTH + 1), "it")


@pytest.mark.parametrize(
    "unit", [b"]0", b"\x8f0", b")\x850", b"}0", b"N", b"\x94", b"Na", b"h\0)R0", b"NQ0"]
)
def test_limits_hold_while_values_are_built(unit, monkeypatch):
    """These pickles never end, so a check of the result would say they are cut."""
    monkeypatch.setattr(limits, "MAX_JSON_CONTAINERS", 1000)
    monkeypatch.setattr(limits, "MAX_JSON_ITEMS", 4000)
    with pytest.raises(DamagedCheckpointError, match="over the limit"):
        unpickle(b"ccollections\ndeque\n\x94]" + unit * 20_000, "it")


@pytest.mark.parametrize("form", [b"}(%su.", b"\x8f(%s\x90."])
def test_keys_that_collide_run_out_of_time(form, monkeypatch):
    monkeypatch.setattr(pickle_limits, "_SECONDS", 0.05)
    monkeypatch.setattr(pickle_limits, "_SECONDS_PER_BYTE", 0)
    numbers = (n * sys.hash_info.modulus for n in range(200_000))
    flood = b"".join(b"\x8a\x0b" + n.to_bytes(11, "little") + b"N" for n in numbers)
    with pytest.raises(DamagedCheckpointError, match="s for reading it"):
        unpickle(form % flood, "it")


def test_a_cut_pickle_is_named_wherever_it_is_cut():
    for protocol in PROTOCOLS:
        data = pickle.dumps({"é": [300, 1 << 70, 2.5, b"x", Slotted]}, protocol)
        for length in range(len(data)):
            with pytest.raises(DamagedCheckpointError, match=r"^it has .* cut short"):
                unpickle(data[:length], "it")


def test_a_newer_protocol_is_named():
    with pytest.raises(NewerFormatError, match="protocol 6"):
        unpickle(b"\x80\x06N.", "it")


@pytest.mark.parametrize("target", ["streams", "pickles"])
@pytest.mark.parametrize(
    "rounds", [3000, pytest.param(100_000, marks=pytest.mark.long)]
)
def test_fuzzed_pickles_give_a_value_or_our_error(target, rounds, tmp_path):
    objects = [Stage.TWO, Slotted(1), Mapped(a=1), Counter("ab"), {1}, deque([b"x"])]
    for protocol in PROTOCOLS[2:]:
        for number, value in enumerate([objects, ARRAYS[14:]]):
            (tmp_path / f"{protocol}-{number}").write_bytes(
                pickle.dumps(value, protocol)
            )
    counts = fuzzing.run(fuzzing.__name__, target, tmp_path, 0, rounds)
    assert min(counts["value"], counts["DamagedCheckpointError"]) > rounds / 10
