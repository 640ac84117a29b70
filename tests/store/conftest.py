from contextlib import closing

import pytest

from gpusleuth.sql.reader import open_reader
from gpusleuth.sql.settings import StoreSettings
from gpusleuth.sql.store import open_store


@pytest.fixture(params=["server", "folder"])
def settings(request, tmp_path):
    if request.param == "server":
        return request.getfixturevalue("store_settings")
    return StoreSettings(location=tmp_path / "store")


@pytest.fixture
def store(settings):
    with closing(open_store(settings)) as store:
        store.migrate()
        yield store


@pytest.fixture
def reader(settings, store):
    reader = open_reader(settings)
    yield reader
