"""A copy of another tool's checkpoint is fitted to a job by every later version."""

from pathlib import Path

from safetensors.torch import load_file

from asyncckpt import AsyncCheckpointer
from tests.release.make_golden_import import Job
from tests.release.test_golden import assert_equal
from tests.release.test_golden_layouts import required_by

GOLDEN = Path(__file__).parent / "golden" / "format-1-imported"


def test_it_resumes_and_verifies():
    job = Job(1)
    with AsyncCheckpointer(job.source, GOLDEN / "imported") as checkpointer:
        checkpoint = checkpointer.load()
    assert_equal(job.gather(), load_file(GOLDEN / "imported.safetensors"))
    assert (checkpoint.step, checkpoint.metadata) == (1, {"epoch": 7})
    assert required_by(checkpoint) == ["imported"]
    checkpoint.verify()
