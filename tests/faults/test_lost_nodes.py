"""A job with a local tier loses ranks, nodes, files and its run, and resumes rightly.

Real torchrun agents restart it each time. With ASYNCCKPT_LONG=1 there are 200 failures.
`pytest -s` counts them by kind, by where they landed and by what served the next load.
"""

import random
import shutil
import statistics
import tempfile
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

from asyncckpt import list_checkpoints
from tests.faults import node_job
from tests.faults.agents import Cluster
from tests.faults.folder_damage import DAMAGES, damage
from tests.faults.job import LONG
from tests.faults.resume_rules import Referee, compare
from tests.support.programs import until

pytest_plugins = ["tests.support.programs"]
pytestmark = pytest.mark.timeout(1800 if LONG else 300)


@dataclass(frozen=True)
class Campaign:
    strategy: str
    layout: tuple[int, ...]  # the ranks on each node
    replicas: int = 1
    overlap: bool = False
    has_window: bool = False

    def __str__(self):
        layout = "+".join(map(str, self.layout))
        extras = "-overlap" * self.overlap + "-window" * self.has_window
        return f"{self.strategy}-{layout}-replicas{self.replicas}{extras}"


@dataclass(frozen=True)
class Failure:
    """A kill, and what else happens. Wide damage reaches more than the replicas."""

    kill: str
    also: str = ""
    phase: str = ""  # that the kill is aimed at; by default any

    def __str__(self):
        return ", ".join(filter(None, (self.kill, self.also)))


CAMPAIGNS = [
    Campaign("fsdp2", (2, 1), overlap=True),
    Campaign("fsdp2", (1, 1, 1), has_window=True),
    Campaign("fsdp2", (1, 1, 1, 1), replicas=2),
    Campaign("ddp", (1, 1), overlap=True, has_window=True),
    Campaign("ddp", (1, 1, 1), replicas=2, overlap=True),
    Campaign("ddp", (2, 1, 1)),
    Campaign("zero1", (1, 1, 1, 1)),
    Campaign("zero2", (2, 2), has_window=True),
    Campaign("zero3", (1, 1), has_window=True),
    Campaign("zero3", (1, 1, 1), overlap=True),
]
# A kill in "prune" comes just after a commit, which the nodes then still hold.
FAILURES = [
    *[Failure("ranks")] * 2,
    *[Failure("nodes lost")] * 3,
    Failure("nodes rebooted"),
    Failure("nodes swapped for old ones"),
    Failure("too many nodes lost"),
    Failure("too many nodes lost", phase="prune"),
    *[Failure("ranks", "damage after")] * 2,
    Failure("ranks", "wide damage after"),
    Failure("ranks", "wide damage after", "prune"),
    *[Failure("ranks", "damage before")] * 2,
    Failure("nodes lost", "damage before"),
    Failure("ranks", "wide damage before"),
    Failure("ranks", "run deleted"),
    Failure("ranks", "run rolled back"),
    Failure("ranks", "run rolled back", "prune"),
]
SHORT_FORM = [
    Failure("ranks", "damage after", "drain"),
    Failure("nodes lost", phase="replication"),
    Failure("ranks", "run rolled back", "prune"),
]


class Trial:
    """Takes one job through its failures."""

    def __init__(self, campaign, launch, tmp_path, shm_path):
        self.campaign, self.chance = campaign, random.Random(str(campaign))
        self.run, self.trace = tmp_path / "run", node_job.Trace(tmp_path / "trace")
        self.referee, self.events = Referee(campaign.replicas), []
        self.landed, self._seconds = Counter(), defaultdict(list)
        self._disks, self._old_folders = (shm_path, tmp_path), []
        self.cluster = Cluster(launch, len(campaign.layout), node_job, self.trace.path)
        for number, ranks in enumerate(campaign.layout):
            self.cluster.start(self.cluster.new_folder(self._disks[number % 2]), ranks)
        self._ready = self._await("ready")

    def fail(self, failure):
        """Let the job live until the failure, and torchrun start it again."""
        workers, is_wide = self._ready["workers"], failure.also.startswith("wide")
        lost = self._some_nodes(is_wide=failure.kill.startswith("too many"))
        pids = [-self.cluster.nodes[name].agent.pid for name in lost]
        if failure.kill == "ranks":
            count = self.chance.choice((1, 1, 2, len(workers)))
            lost, pids = [], [w["pid"] for w in self.chance.sample(workers, count)]
        strikes, phase = [], failure.phase or self.chance.choice([*node_job.PHASES])
        if failure.also.endswith("damage before"):
            phase = "landing" if phase == "load" else phase
            aim = self._aim(self.chance.choice([*node_job.PHASES, "drain", "drain"]))
            strikes.append(aim | {"damage": self._damages(is_wide)})
        strikes.append(self._aim(phase) | {"kill": pids})
        self._begin(strikes)
        self._note_landing(self._await("kill"))

        for name in lost:
            self._replace(name, failure.kill)
        self._ready = self._await("ready")
        self._list_run()
        if failure.also.endswith("damage after"):
            for folder, kind, seed in self._damages(is_wide):
                self.trace("harm", harmed=Path(folder).name)
                damage(folder, kind, seed)
        elif failure.also.startswith("run"):
            self._delete(is_whole=failure.also == "run deleted")

    def finish(self):
        self._begin([])
        agents = [node.agent for node in self.cluster.nodes.values()]
        until(
            lambda: self._read() and None not in [agent.code for agent in agents],
            self.cluster.output,
        )
        assert not any(agent.code for agent in agents), self.cluster.output()
        self._list_run()
        self._read()

    def _some_nodes(self, *, is_wide):
        names, replicas = sorted(self.cluster.nodes), self.campaign.replicas
        counts = (replicas + 1, len(names)) if is_wide else (1, replicas)
        return self.chance.sample(names, self.chance.randint(*counts))

    def _damages(self, is_wide):
        kinds = [*DAMAGES, "wipe", "wipe", "flip shard"]
        return [
            (str(self.cluster.nodes[name].folder), kind, self.chance.random())
            for kind in [self.chance.choice(kinds)]
            for name in self._some_nodes(is_wide=is_wide)
        ]

    def _aim(self, phase):
        most = {"load": 1, "drain": 2, "commit": 2, "prune": 2}.get(phase, 10)
        usual = statistics.median_low(self._seconds[phase] or [0.02])
        turn = self.chance.randint(1, most) if LONG else 2
        return {"phase": phase, "turn": turn, "delay": usual * self.chance.random()}

    def _begin(self, strikes):
        nodes = [worker["node"] for worker in self._ready["workers"]]
        striker = nodes.index(
            self.chance.choice(nodes)
        )  # A node's first rank tidies it.
        orders = {
            "life": self.referee.life + 1,
            "campaign": asdict(self.campaign),
            "run": str(self.run),
            "is_fresh": not self._commits(),
            "strikes": strikes,
            "striker": 0 if any(s["phase"] == "prune" for s in strikes) else striker,
        }
        self.trace("begin", **orders)
        node_job.give_orders(self.trace, self._ready, orders)

    def _replace(self, name, how):
        node = self.cluster.remove(name)
        folder = node.folder
        if how != "nodes rebooted":
            self.trace("harm", harmed=name)
            folder = self.cluster.new_folder(self.chance.choice(self._disks))
            if how == "nodes swapped for old ones" and self._old_folders:
                folder = self._old_folders.pop(0)
            self._old_folders.insert(0, node.folder)
        self.cluster.start(folder, node.ranks)

    def _commits(self):
        names = (path.parent.name for path in self.run.glob("step-*/manifest.json"))
        return sorted(names, key=lambda name: int(name.split("-")[2]))

    def _list_run(self):
        self.trace("listed", folders=self._commits())
        for checkpoint in list_checkpoints(self.run):
            checkpoint.verify()

    def _delete(self, *, is_whole):
        names = self._commits()
        if not is_whole:
            names = names[-self.chance.randint(1, max(len(names) - 1, 1)) :]
        for folder in [self.run] if is_whole else [self.run / name for name in names]:
            shutil.rmtree(folder, ignore_errors=True)
        self.trace("deleted", folders=names)
        self._list_run()

    def _read(self):
        for event in self.trace.news():
            self.events.append(event)
            self.referee.note(event)
            if event["event"] == "leave":
                self._seconds[event["phase"]].append(event["seconds"])
        return True

    def _await(self, name):
        """The event of that name since this life began. A hang ends the test here."""

        def find():
            self._read()
            for event in reversed(self.events):
                if event["event"] in (name, "begin"):
                    return event["event"] == name and event
            return None

        return until(find, self.cluster.output)

    def _note_landing(self, kill):
        inside = Counter()
        for event in self.events[: self.events.index(kill)]:
            if (event.get("life"), event.get("rank")) == (kill["life"], kill["rank"]):
                change = {"enter": 1, "leave": -1}.get(event["event"], 0)
                inside[event.get("phase")] += change
        self.landed.update(list(+inside) or ["between"])


@pytest.fixture
def shm_path():
    folder = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(prefix="asyncckpt-test-", dir=folder) as path:
        yield Path(path)


@pytest.mark.parametrize("campaign", CAMPAIGNS if LONG else CAMPAIGNS[:1], ids=str)
def test_a_job_that_loses_nodes_resumes_from_the_newest_step_that_it_may(
    campaign, shm_path, launch, tmp_path
):
    trial = Trial(campaign, launch, tmp_path, shm_path)
    failures = trial.chance.sample(FAILURES, len(FAILURES)) if LONG else SHORT_FORM
    for failure in failures:
        trial.fail(failure)
    trial.finish()

    steps = max(e["step"] for e in trial.events if e["event"] == "step")
    digested = sorted({e["step"] for e in trial.events if e["event"] == "state"})
    oracle = node_job.Trace(tmp_path / "uninterrupted")
    arguments = oracle.path, campaign.strategy, steps, digested
    for process in launch(sum(campaign.layout), node_job.uninterrupted, *arguments):
        assert process.wait() == 0, process.output
    compare(trial.events, oracle.news())

    referee = trial.referee
    print(f"\n{campaign}: {len(failures)} failures")
    print("  kinds:", dict(Counter(map(str, failures))))
    print("  kills landed in:", dict(trial.landed))
    print("  loads judged as:", dict(referee.checks))
    print("  loads served from:", dict(referee.sources))
    assert referee.checks["within the replicas"]
    assert any("peer" in source for source in referee.sources)
