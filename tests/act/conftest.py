import os

import pytest

from tests.act import standins


def _served(kind):
    @pytest.fixture
    def fixture():
        with standins.serving(kind()) as service:
            yield service

    return fixture


pagerduty, slack = _served(standins.PagerDuty), _served(standins.Slack)
hook, kubernetes = _served(standins.Service), _served(standins.Kubernetes)


@pytest.fixture
def scontrol(tmp_path_factory, monkeypatch):
    stand_in = standins.Scontrol(tmp_path_factory.mktemp("slurm"))
    monkeypatch.setenv("PATH", f"{stand_in.folder}:{os.environ['PATH']}")
    return stand_in
