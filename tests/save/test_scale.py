"""Nothing that a commit or a load handles grows with ranks times tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.scale import measure
from benchmarks.scale_job import SHARDED, DenseJob, PipelineJob

FEW, MANY = 4, 32
FOR_EACH_RANK = {"manifest_bytes": 100, "store_bytes": 1500, "store_writes": 5}
FOR_EACH_RANK_OF_A_STAGE = {
    "manifest_bytes": 110,
    "store_bytes": 5000,
    "store_writes": 9,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def run(job, **options):
        with ThreadPoolExecutor(1) as executor:
            scratch = tmp_path_factory.mktemp("scale")
            return measure(
                job, scratch, executor, 1, repeats=0, sockets=False, **options
            )

    return run


@pytest.mark.parametrize("strategy", SHARDED)
def test_a_commit_grows_with_ranks_plus_tensors(strategy, run):
    small, deep, wide, both = (
        run(DenseJob(strategy, ranks, layers, width=256, vocabulary=1024))
        for ranks in (FEW, MANY)
        for layers in (1, 8)
    )
    for figure in ("manifest_bytes", "store_bytes"):
        # More tensors cost the same, however many ranks there are.
        for_tensors = deep[figure] - small[figure]
        assert both[figure] - wide[figure] <= 1.1 * for_tensors + 20 * MANY, figure
    for figure, most in FOR_EACH_RANK.items():
        assert 0 < wide[figure] - small[figure] <= most * (MANY - FEW), figure
    assert both["store_writes"] == wide["store_writes"]

    assert both["load"]["indexes"] == 1
    assert both["load_on_half_the_ranks"]["indexes"] == 3  # and rank 0's values
    assert both["load"]["index_bytes"] < 1.1 * deep["load"]["index_bytes"]


def test_the_requests_of_a_ddp_load_grow_with_ranks_and_not_their_square(run):
    def requests_of_a_rank(ranks):
        job = DenseJob("ddp", ranks, layers=1, width=256, vocabulary=1024)
        return run(job)["load"]["requests"]

    assert requests_of_a_rank(64) == requests_of_a_rank(16)


@pytest.fixture(scope="module")
def pipelines(run):
    """Few or many ranks, by few or many layers. The tie adds a round of hashes."""
    return [
        run(PipelineJob(ranks, 2, layers, shrink=32, tied=True), loads=False)
        for ranks in (FEW, MANY)
        for layers in (7, 19)
    ]


@pytest.mark.parametrize("figure", FOR_EACH_RANK_OF_A_STAGE)
def test_a_pipelines_commit_grows_with_ranks_plus_tensors(figure, pipelines):
    small, deep, wide, both = (found[figure] for found in pipelines)
    assert 0 < wide - small <= FOR_EACH_RANK_OF_A_STAGE[figure] * (MANY - FEW)
    # The 732 more tensors cost each further rank far less than a byte each.
    most = 0 if figure == "store_writes" else 120
    assert (both - wide) - (deep - small) <= most * (MANY - FEW)


def test_made_up_bytes_tie_only_the_embedding(pipelines):
    job = PipelineJob(1, 1, 7, shrink=32)
    assert pipelines[0]["tensors"] == len(job.state(0).pieces) - 3  # with its moments


def test_each_rank_of_another_split_reads_little_more_than_its_share(run):
    found = run(PipelineJob(16, 4, layers=7, shrink=4))
    for stages in (4, 2):
        load = found[f"load_on_half_the_ranks_in_{stages}_stages"]
        assert load["ranks_checked"] == 8
        assert 1 <= load["read_over_wanted"] <= 1.5
