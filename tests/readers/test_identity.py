from pathlib import PurePath

import pytest

from gpusleuth.shippers.hostlist import expand_hosts
from gpusleuth.shippers.identity import identify
from gpusleuth.shippers.node_names import node_from_path

UID = "0808e410-ae69-2668-60b7-15486a9da477"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("slurm-123.out", {"job": "123"}),
        ("slurm-123_4.out", {"job": "123_4"}),
        ("slurm-123-rank3.err", {"job": "123", "rank": 3}),
        ("gpt-5b-270667.out", {"job": "270667"}),
        ("sweep_270667_12.log", {"job": "270667_12"}),
        ("270667.err", {"job": "270667"}),
        ("train-20260713-270667.out", {"job": "270667"}),
        ("train.o4711", {"job": "4711"}),
        ("train-20260713.log", {}),
        ("train_20260713_140500.log", {}),
        ("train-2026-07-13-140500.log", {}),
        ("train-1783969354.log", {}),
        ("llama-4096.log", {}),
        ("eval-step-150000.log", {}),
        ("nccl-gpu01-48211.log", {}),
        ("logs/rank3.log", {"rank": 3}),
        ("train_rank_12000.log", {"rank": 12000}),
        ("out/rank.5/stderr", {"rank": 5}),
        ("local_rank_3.log", {"local_rank": 3}),
        ("node_rank_1.log", {}),
        ("lora_rank_16/train.log", {}),
        ("rank9999999.log", {}),
        ("nccl_trace_rank_14", {"rank": 14}),
        ("traces/_dump_0", {"rank": 0}),
        ("/l/77_9hdb_35a/attempt_2/3/stderr.log", {"job": "77", "attempt": 2, "local_rank": 3}),
        ("none_9hdbw35a/attempt_0/1/stdout.log", {"attempt": 0, "local_rank": 1}),
        ("attempt_0/1/stdout.log", {"attempt": 0, "local_rank": 1}),
        (
            f"/var/log/pods/ml_asr-v2-worker-3_{UID}/pytorch/1.log",
            {"job": "ml/asr-v2", "pod": "asr-v2-worker-3", "attempt": 1},
        ),
        (f"tune-7-x2v9k_ml_main-{'a' * 64}.log", {"job": "ml/tune", "pod": "tune-7-x2v9k"}),
        ("logs/lumen-master-0.log", {"pod": "lumen-master-0"}),
    ],
)
def test_identify(path, expected):
    assert identify(PurePath(path)) == expected


@pytest.mark.parametrize(
    ("path", "node"),
    [
        ("gpu-043/dmesg.txt", "gpu-043"),
        ("nodes/gpu-043/var/log/kern.log.1", "gpu-043"),
        ("dmesg/tr-08.txt", "tr-08"),
        ("bc072.dmesg", "bc072"),
        ("ws302.dmesg.txt", "ws302"),
        ("kmsg/wk-b2-09", "wk-b2-09"),
        ("dmesg-node7.log", "node7"),
        ("journal-sky-062.log", "sky-062"),
        ("dmesg_gn44_20260803T061601Z.txt", "gn44"),
        ("2026-08-03/node-1/dmesg-T-after-reboot (1).txt", "node-1"),
        ("gpu-043/dmesg-for-support.txt", "gpu-043"),
        ("n1.example.org.dmesg", "n1.example.org"),
        ("10.0.0.5.dmesg", "10.0.0.5"),
        ("t-01.dmesg", "t-01"),
        ("k-a100-3/dmesg.txt", "k-a100-3"),
        ("alpha/dmesg.txt", "alpha"),
        ("a.zip!srv-g2.dmesg.bz2", "srv-g2"),
        ("gpu-7.tar.zst!dmesg.txt", "gpu-7"),
        ("dmesg.txt", None),
        ("dmesg2.txt", None),
        ("dmesg-2.txt", None),
        ("dmesg.0", None),
        ("incident-42/logs/dmesg-20260713.txt", None),
        ("notes.txt", None),
        ("gpu7_nvidia-smi_q.txt", "gpu7"),
        ("gpu7-xid79.txt", "gpu7"),
        ("alpha/nvidia-smi.txt", "alpha"),
        ("alpha.dmesg", "alpha"),
        ("gpu7/03_first_try.txt", "gpu7"),
        ("x/dmesg.txt", None),
        ("4th-try.txt", None),
        ("bad_link2.txt", None),
        ("my-dmesg2-again.txt", None),
        ("smi2.txt", None),
        ("dmesg-broken.txt", None),
        ("Downloads/lspci.txt", None),
    ],
)
def test_node_from_path(path, node):
    assert node_from_path(PurePath(path)) == node


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a[009-010,44],login", ["a009", "a010", "a44", "login"]),
        ("r[1-2]n[9-10]-ib", ["r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib"]),
        ("None assigned", None),
        ("gpu[001-00+", None),
        ("n[5-1]", None),
        ("n[0-999999999]", None),
        ("a[0-999]b[0-999]", None),
    ],
)
def test_expand_hosts(text, hosts):
    assert expand_hosts(text) == hosts
