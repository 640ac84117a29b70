import pytest

from gpusleuth.stream_jobs.broker import Broker


@pytest.fixture
def broker(embedded_kafka):
    return Broker(embedded_kafka, lambda: None)
