import pytest

from tests.faults.job import Job


@pytest.fixture
def job():
    return Job()
