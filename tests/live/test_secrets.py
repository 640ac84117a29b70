import pytest

from gpusleuth.config import load_config
from gpusleuth.schemas.errors import UserError
from gpusleuth.shippers.courier import Courier

SECRET = "hunter2"


def loaded(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    return load_config(tmp_path / "c.yaml")


def with_password(tmp_path, password):
    return loaded(tmp_path, f"kafka:\n  sasl:\n    username: me\n    password: {password}\n")


def test_a_secret_comes_from_text_a_file_or_a_variable(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text(f"{SECRET}\r\n")
    monkeypatch.setenv("SITE", SECRET)
    forms = (SECRET, f"{{file: {tmp_path}/secret}}", "{env: SITE}")
    configs = [with_password(tmp_path, form) for form in forms]
    monkeypatch.setenv("GPUSLEUTH_KAFKA__SASL__PASSWORD", SECRET)
    monkeypatch.setenv("GPUSLEUTH_KAFKA__TLS", "true")
    configs.append(with_password(tmp_path, "other"))
    for config in configs:
        assert config.kafka.client_config()["sasl.password"] == SECRET
        assert SECRET not in repr(config) + str(config) + config.model_dump_json()
    assert configs[-1].kafka.client_config()["security.protocol"] == "SASL_SSL"


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"store: \n  password: {form}"
            for form in ("*hunter2", "!hunter2", "!hunter2!x", "{hunter2}", "[hunter2]")
        ),
        "store: {password: {env: hunter2!}}",
        "store: {pasword: hunter2}",
        "store: {location: 'http://me:hunter2@db/x'}",
        "kafka: {brokers: 'me:hunter2@kafka:9092'}",
        "kafka: {schema_registry: 'http://me:hunter2@registry'}",
        "kafka: {sasl: {password: hunter2}}",
        "kafka: {tls: {cert_file: a, key_file: '-----BEGIN hunter2'}}",
    ],
)
def test_no_error_repeats_a_secret(tmp_path, text):
    with pytest.raises(UserError) as raised:
        loaded(tmp_path, text).store.password.reveal("store.password")
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("kafka:\n  tls:\n", "set tls to true or false"),
        ("kafka: {tls: {cafile: x}}", "did you mean ca_file"),
        ("kafka: {tls: {ca_file: /no/such}}", "kafka.tls.ca_file: cannot read /no/such"),
        ("kafka: {tls: {ca_file: /dev/null}}", "kafka.tls.ca_file: /dev/null has no PEM"),
        ("kafka: {sasl: {username: a, password: 0123}}", "give a quoted text"),
        ("kafka: {sasl: {username: a, password: {env: NO_SUCH}}}", "NO_SUCH is not set"),
        ("kafka: {sasl: {username: a, password: {file: /dev/null}}}", "/dev/null is empty"),
        ("store: {location: 'http://db', tls: true}", "tls needs a location that starts"),
    ],
)
def test_mistakes_are_named(tmp_path, text, expected):
    with pytest.raises(UserError, match=expected):
        Courier(loaded(tmp_path, text).kafka)
