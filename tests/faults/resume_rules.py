"""Judges each load of `node_job` from the trace alone, with none of the library's code.

A save is known by its life and step. Training is deterministic, so a stale checkpoint
has the right bytes for its step. Only its ancestry gives it away.
"""

from collections import Counter


class Referee:
    """Give `note` every event in the trace's order. It raises at a broken rule."""

    def __init__(self, replicas):
        self.replicas, self.life = replicas, 0
        self.sources, self.checks = Counter(), Counter()
        self._parents = {}  # the save that each life resumed from
        self._is_killed = self._has_read_run = False
        self._saves = {}  # by the name of a folder in the run
        self._newest = None  # in the run, when this life began
        self._durable = None  # the latest commit that was reported or seen
        self._deleted = set()  # commits that were taken out of the run
        self._known = {}  # by node, the latest commit that it has been told of
        self._knew = {}  # the same, when this life began
        self._complete = None  # the latest local save that was reported complete
        self._harmed = {}  # by save, the nodes that were harmed since its step

    def note(self, event):
        if handle := getattr(self, f"_on_{event['event'].replace(' ', '_')}", None):
            handle(event)

    def _descends(self, save, ancestor):
        while save and ancestor and save[0] != ancestor[0]:
            save = self._parents[save[0]]
        return not ancestor or bool(save and save[1] >= ancestor[1])

    # What the test does.

    def _on_listed(self, event):
        """The run's committed folders, oldest first, while no process is at work."""
        self._newest = None
        for name in event["folders"]:
            save = self.life, int(name.split("-")[1])
            self._newest = self._saves.setdefault(name, save)
        assert self._descends(self._newest, self._durable), (
            f"the commit {self._durable} is lost: the run's newest is {self._newest}"
        )
        self._durable = self._newest

    def _on_deleted(self, event):
        self._deleted |= {self._saves[name] for name in event["folders"]}
        self._durable = self._complete = None

    def _on_harm(self, event):
        self._known.pop(event["harmed"], None)
        self._knew.pop(event["harmed"], None)
        for nodes in self._harmed.values():
            nodes.add(event["harmed"])

    def _on_begin(self, event):
        assert self._is_killed or not self.life, f"life {self.life} ended by itself"
        self.life, self._is_killed, self._has_read_run = event["life"], False, False
        self._harmed[self.life, None] = set()
        # A load replaces what the nodes know, unless it is killed.
        self._knew, self._known = self._known, {}

    # What the job does.

    def _on_kill(self, event):
        self._is_killed = True

    def _on_error(self, event):
        assert self._is_killed, f"training ended with no kill:\n{event['text']}"

    def _on_step(self, event):
        self._harmed.setdefault((self.life, event["step"]), set())

    def _on_complete(self, event):
        self._complete = max(self._complete or (), (self.life, event["step"]))

    def _on_committed(self, event):
        save = self.life, event["step"]
        self._durable = max(self._durable or (), save)
        if event["leads"]:
            self._known[event["node"]] = save

    def _on_read_from_the_run(self, event):
        self._has_read_run = True

    def _on_loaded(self, event):
        save = event["save"] and tuple(event["save"])
        if event["node"] not in self._harmed[self.life, None]:
            self._known[event["node"]] = self._newest
        if self.life in self._parents:
            assert save == self._parents[self.life], "the ranks loaded different saves"
            return
        self._parents[self.life] = save
        self._refuse_stale(save)
        self._refuse_needless_loss(save)
        self.sources[_source(event)] += 1

    def _refuse_stale(self, save):
        if not self._newest:
            assert not save, f"a stale resume from {save}: the run is empty"
            return
        assert self._descends(save, self._newest), (
            f"a stale resume from {save}: the run's newest is {self._newest}"
        )
        # A commit that no node knows of is the same to them as one that was killed.
        for commit in self._deleted.intersection(self._knew.values()):
            if self._descends(commit, self._newest):
                self.checks["rolled back"] += 1
                assert not self._descends(save, commit), (
                    f"a stale resume from {save}: the run was rolled back from {commit}"
                )

    def _refuse_needless_loss(self, save):
        complete = self._complete
        # Until a run's first commit, no local checkpoint counts.
        if not (complete and self._newest):
            return
        if len(harmed := self._harmed[complete]) > self.replicas:
            self.checks["beyond the replicas"] += 1
            return
        self.checks["within the replicas" if harmed else "intact"] += 1
        assert self._descends(save, complete), (
            f"a needless loss: {save} was loaded, though {complete} was complete "
            f"and only {harmed or 'no node'} was harmed"
        )
        if save == complete or not harmed:
            assert not self._has_read_run, f"{save} was needlessly read from the run"


def _source(loaded):
    """Where the job's metrics say that it came from. This is only counted."""
    if not loaded["save"]:
        return "nothing"
    places = ("node", "peer", "run")
    return "+".join(p for p in places if loaded[f"checkpoint/load_{p}_bytes"])


def compare(events, oracle):
    """Every loss, loaded state and last state equals the uninterrupted run's."""
    truth = {(e["event"], e["rank"], e["step"]): e for e in oracle}
    for event in events:
        if event["event"] in ("step", "state"):
            expected = truth[event["event"], event["rank"], event["step"]]
            assert expected.items() <= event.items(), f"{event} is not {expected}"
