"""Real processes against Apache Kafka, over TLS."""

import json
import sys
import uuid
from pathlib import Path

from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.shippers.courier import Courier, Parcel
from tests.devices.support import serving
from tests.live.helpers import append
from tests.secure.conftest import PASSWORD
from tests.secure.registry import registry_handler
from tests.services.processes import Process, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/read_verdicts.py"
XID = "Jul 13 19:02:34 n1 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"
QUIET = ("--no-kernel-log", "--no-journal", "--no-ranks")


def config(folder, kafka, **sections):
    path = folder / f"{uuid.uuid4().hex}.yaml"
    sections = {"store": {"location": folder / "store"}, "stream": {"partitions": 1}} | sections
    path.write_text(json.dumps({"kafka": kafka} | sections, default=str))
    return "--config", path


def login(secure_kafka, pki, password, mechanism="SCRAM-SHA-512"):
    return {
        "brokers": secure_kafka.login,
        "tls": {"ca_file": pki / "ca.pem"},
        "sasl": {"mechanism": mechanism, "username": "sleuth", "password": password},
    }


def mutual(secure_kafka, pki):
    files = {"ca_file": "ca.pem", "cert_file": "client.pem", "key_file": "client.key"}
    tls = {key: pki / name for key, name in files.items()}
    return {"brokers": secure_kafka.mutual, "tls": tls | {"key_password": PASSWORD}}


def test_a_fault_goes_from_ship_to_a_stock_consumer(secure_kafka, pki, start_gpusleuth, tmp_path):
    schemas = []
    with serving(registry_handler(schemas)) as registry:
        url = f"http://127.0.0.1:{registry.server_port}"
        scram = login(secure_kafka, pki, {"file": pki / "password"}) | {"schema_registry": url}
        stream = start_gpusleuth("stream", *config(tmp_path, scram, detect={"settle_seconds": 1}))
        append(tmp_path / "kern.log", XID)
        plain = login(secure_kafka, pki, {"env": "SITE_SECRET"}, "PLAIN")
        logs = [{"path": tmp_path / "kern.log", "machine": True}]
        settings = config(tmp_path, plain, ship={"node": "n1", "logs": logs})
        stream.wait_for_output("worker ready")
        ship = start_gpusleuth("ship", *QUIET, *settings, env={"SITE_SECRET": PASSWORD})
        command = [sys.executable, EXAMPLE, "--brokers", secure_kafka.open, "--registry", url]
        reader = Process(command, tmp_path)
        try:
            reader.wait_for_output("revision 1 open critical gpu_off_bus")
        finally:
            reader.kill()
    assert [subject for subject, _ in schemas] == ["gpusleuth.verdicts-value"]
    assert (ship.stop(), stream.stop()) == (0, 0)
    assert PASSWORD not in ship.output + stream.output
    assert "WARNING" not in ship.output + stream.output


def test_a_client_certificate_admits_both_clients(
    secure_kafka, pki, start_gpusleuth, run_gpusleuth, tmp_path
):
    settings = config(tmp_path, mutual(secure_kafka, pki) | {"topic_prefix": "mutual"})
    start_gpusleuth("stream", *settings).wait_for_output("worker ready")
    append(tmp_path / "dmesg.txt", XID)
    assert run_gpusleuth("replay", tmp_path / "dmesg.txt", *settings).returncode == 0


def test_wrong_settings_give_clear_errors(secure_kafka, pki, start_gpusleuth, tmp_path):
    right, wrong = (login(secure_kafka, pki, password) for password in (PASSWORD, "not-this-one"))
    refused = "it refused the user name or password in kafka.sasl"
    cases = [
        (wrong, refused),
        (login(secure_kafka, pki, "not-this-one", "PLAIN"), refused),
        (login(secure_kafka, pki, PASSWORD, "SCRAM-SHA-256"), "not offer this kafka.sasl.mech"),
        (right | {"tls": {"ca_file": pki / "stranger.pem"}}, "its certificate is not trusted"),
        (right | {"brokers": secure_kafka.login.replace("127.0.0.1", "localhost")}, "this name"),
        ({"brokers": secure_kafka.mutual, "tls": right["tls"]}, "it wants a client certificate"),
        ({"brokers": secure_kafka.login}, "kafka.tls"),
        (right | {"brokers": secure_kafka.open}, "kafka.tls"),
        (right | {"sasl": None}, "kafka.sasl"),
        (right | {"brokers": secure_kafka.open, "tls": False}, "its listener takes no login"),
    ]
    stream = start_gpusleuth("stream", *config(tmp_path, wrong))
    ship = start_gpusleuth("ship", *QUIET, *config(tmp_path, wrong))
    couriers = {Courier(KafkaSettings(**kafka)): expected for kafka, expected in cases}
    parcel = Parcel(b"", b"", (b"", b""))

    def all_are_told_why():
        assert not any(courier.deliver(parcel, 0) for courier in couriers)
        return all(expected in str(each.problem) for each, expected in couriers.items())

    wait_until(all_are_told_why, what=lambda: [courier.problem for courier in couriers])
    ship.wait_for_output(refused)
    assert ship.stop() == 0
    assert "not-this-one" not in ship.output
    assert stream.wait() == 2
    assert stream.output == f"gpusleuth: cannot use Kafka at {secure_kafka.login}: {refused}\n"
