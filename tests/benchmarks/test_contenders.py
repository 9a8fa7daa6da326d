"""The benchmark at a tiny size, untimed. Each trial checks its own loads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import targets
from benchmarks.contenders import CONTENDERS
from benchmarks.results import rows_of
from tests.support.servers import require_minio

pytestmark = pytest.mark.long
ROOT = Path(__file__).parents[2]
TINY = "--size 0.002 --tensors 80 --samples 20000 --rounds 1 --saves 1 --seconds 5"
TINY += " --kills 3 --between-kills 2"
# One command, since each pays for the imports again.
SUITES = "state pipeline small many s3 lora resume train-zero3 budget local"
SUITES += " failures-idle"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    require_minio()
    folder = tmp_path_factory.mktemp("bench")
    (folder / "mine").write_text("a user's file")
    arguments = f"{SUITES} {TINY} --context 8 --out".split()
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        *arguments,
        folder,
        "--baseline",
        ".",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="module")
def results(out):
    return json.loads((out / "results.json").read_text())


@pytest.mark.timeout(900)
def test_every_contender_saves_and_its_load_restores_the_state(results):
    rows = [row for suite in results["suites"] for row in rows_of(results, suite)]
    assert [(row.name, row.error) for row in rows if row.error] == []
    assert {row.name for row in rows} >= set(CONTENDERS) - {"dlrover"}  # optional


def test_cold_loads_come_from_the_disk(results):
    floor, *others = rows_of(results, "state")  # its reads bypass the page cache
    for row in others:
        assert row["disk_read"] >= 0.9 * floor["disk_read"], row.name


def test_a_resume_reads_no_skipped_sample(results):
    ours = rows_of(results, "resume")[0]
    assert (ours["skipped"], ours["skipped_read"]) == (18_000, 0)


def test_every_target_of_the_suites_that_ran_is_judged(results, out):
    ran = set(SUITES.split())
    due = {t.text for t in targets.TARGETS if set(t.suites) & ran and not t.dense}
    judged = {t.text for t, _, value in targets.measured(results) if value is not None}
    assert judged == due
    assert all(text in (out / "results.md").read_text() for text in due)


def test_it_leaves_its_results_and_the_users_files_and_no_checkpoint(out):
    plots = {"state.png", "pipeline.png", "s3.png", "train-zero3.png"}
    plots.add("failures.png")
    kept = {"mine", "results.json", "results.md", "ranks.log"}
    assert {path.name for path in out.iterdir()} == plots | kept
