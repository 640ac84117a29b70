import base64
import random

import pytest

from gpusleuth.schemas.batch import Block
from gpusleuth.shippers.masking import MASK, Masker

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "q7Zt4Lm9" * 5


def masked(*texts, masker=None, source=1):
    block = Block("logs", {"text": texts}, {"source_id": source})
    return list((masker or Masker()).masked(block).columns["text"])


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        *(("using {} now", start + RANDOM) for start in ("hf_", "ghp_", "sk-", "glpat-", "xoxb-")),
        ("id {}", "AKIA" + "Q7ZT" * 4),
        ("jwt: {}", f"eyJ{RANDOM}.{RANDOM}.{RANDOM}"),
        ("+ export WANDB_API_KEY={}", "0f" * 20),
        ("+ wandb login {}", "0f" * 20),
        ("AWS_SECRET_ACCESS_KEY={} x", f"a/{RANDOM}+b"),
        ("AccountKey={};Suffix=x", f"{RANDOM}=="),
        ("Namespace(hub_token='{}', lr=1)", RANDOM),
        ('{{"api_key": "{}", "n": 1}}', RANDOM),
        (r'"{{\"access_token\": \"{}\"}}"', RANDOM),
        ("train.py --hf-token {} --lr 1", RANDOM),
        ("['train.py', '--token', '{}']", RANDOM),
        ("{{'password': '{}', 'n': 1}}", "two words"),
        ('password="{}" n=1', "it's"),
        ("PGPASSWORD={} psql", "hunter"),
        ("mysql --password {} -h x", "hunter"),
        ("  db_password: {}", "hunter"),
        ("postgres://me:{}@db:5432/x", "p@ss:word"),
        ("postgres://me:{}@db/x", "hun/ter2"),
        ("https://{}@git/x.git", "0f" * 20),
        ("curl -u me:{} x", "hunter2"),
        (r"{{'cmd': 'login\n{}'}}", "hf_" + RANDOM),
        ("x%3D{}", "glpat-" + RANDOM),
        ("  wandb_api_key ........... {}", "0f" * 20),
        ("  db_password ........... {}", "hunter2"),
        ("WANDB_API_KEY {}", "0f" * 20),
        ("DB_PASS={} x", RANDOM),
        ("MYSQL_PWD={}", "hunter2"),
        ("<password>{}</password>", "hunter 2"),
        ("redis://:{}@db", "hunter"),
        ("https://a@b.com:{}@example.com/simple", "hunter"),
        ("aws configure set aws_secret_access_key {}", f"a/{RANDOM}"),
        ("aws configure set aws_session_token {}", RANDOM),
        ("wandb.login(key='{}')", "0f" * 20),
        ('login("{}")', RANDOM),
        ("machine example.com login me password {}", "hunter"),
        ("  password {}", "0f" * 20),
        ("Server=x;Uid=a;Pwd={};Encrypt=yes", "hunter"),
        ("docker login -u me -p {} example.com", "hunter"),
        ("sshpass -p {} ssh -p 22 x", "hunter"),
        ("mysqldump -uroot -p{} db", "hunter"),
        ("Cookie: session={}", f"{RANDOM}; theme=dark"),
        ("{{'Set-Cookie': 'id={}', 'n': 1}}", RANDOM),
        ("{{'Authorization': 'Basic {}'}}", "bWU6eA=="),
        ("curl -H Bearer {}", RANDOM),
        ("https://s3/x?X-Amz-Signature={}&a=1", "0f" * 32),
        ("-----BEGIN " + "PRIVATE KEY-----{}", rf"\n{RANDOM}\n"),
    ],
)
def test_a_secret_is_masked_and_the_rest_stays(line, secret):
    assert masked("step 1", line.format(secret)) == ["step 1", line.format(MASK)]


@pytest.mark.parametrize(
    "line",
    [
        "step 10 | loss 2.1 | tokens/s: 123456 | max_tokens=4096 | time per token: 12.5ms",
        "eos_token='<|endoftext|>' pad_token=tokenizer.eos_token_identifier token=None",
        "ms_per_token=0.0123456789012345678 per_token=1.2345678901234567e-05",
        "KeyError: key=model.layers.31.self_attn.q_proj.weight",
        "store->get('0') got error: wait timeout, keys: /default_pg/0//cuda//0",
        "Failed password for root from 10.0.0.1 port 22",
        "cannot get secret: connection refused",
        "  db_password ........... None",
        "  eod_token ........... 50256",
        "SECOND_PASS=1 OLDPWD=/home/me",
        "ssh://git@host/x.git http://gpu-017:8000/a@b",
        "git+ssh://git@example.com:team/x.git@main",
        "SHLVL=1;PWD=/home/me",
        "mysql -u me -p db; mkdir -p /x",
        "login ok && mkdir -p /x",
        "password=None secret=False",
        "http://gpu-017:8000/v1/models?user=a@b.org",
        "task-0123456789abcdef0123456789 /scratch/sk-0123456789abcdef0123456789/x",
        "token=/var/run/secrets/k8s/token",
        "NVRM: GPU at PCI:0000:3b:00: GPU-6f1e2d3c-0a1b-4c5d-8e9f-0123456789ab",
    ],
)
def test_look_alikes_stay(line):
    assert masked(line) == [line]


def test_a_private_key_is_masked_across_ticks_and_only_in_its_file():
    body = base64.encodebytes(random.Random(1).randbytes(118)).decode().split()
    edge = "-----{} RSA " + "PRIVATE KEY-----"
    masker = Masker()
    assert masked(edge.format("BEGIN"), body[0], masker=masker)[1] == MASK
    assert masked(body[1], masker=masker, source=2) == [body[1]]
    rest = ["CUDA error", f"[rank0]: {body[1]}", body[2], edge.format("END"), body[0]]
    assert masked(*rest, masker=masker) == ["CUDA error", f"[rank0]: {MASK}", MASK, *rest[3:]]
