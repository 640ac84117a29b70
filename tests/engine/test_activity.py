import pytest

from gpusleuth.detectors.jobs.activity import Activity, activity_of


@pytest.mark.parametrize(
    ("frames", "is_loading"),
    [
        (["DataLoader.__next__ (/home/a/train.py:12)"], True),
        (["ShardDataset.__getitem__ (/env/site-packages/ours/shards.py:12)"], True),
        (["Requests.__next__ (/home/a/serve.py:12)"], False),
        (["__next__ (train.py:12)"], True),
        (["read (io.py:3)", "__next__ (/home/a/feed/batches.py:12)"], True),
        (["__next__ (ours/data/mix.py:12)"], True),
        (["__next__ (transformers/generation/streamers.py:223)"], False),
        (["__next__ (/env/site-packages/grpc/_channel.py:543)"], False),
        (["__next__ (/usr/lib/python3.11/multiprocessing/pool.py:861)"], False),
        (["forward (model.py:9)", "__next__ (serve.py:12)"], False),
        (["synchronize (torch/cuda/__init__.py:9)", "__next__ (serve.py:12)"], False),
    ],
)
def test_what_counts_as_a_loader(frames, is_loading):
    assert (activity_of([*frames, "<module> (main.py:1)"]) == Activity.LOADING) == is_loading
