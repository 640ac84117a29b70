import copy
import io
import random

import fastavro
import pytest

from gpusleuth.schemas import batch, findings, verdict
from gpusleuth.schemas.codec import Codec, DecodeError, UnknownSchemaError, fingerprint_of
from gpusleuth.schemas.definitions import schema_of, signals
from gpusleuth.schemas.notation import format_ranks, parse_ranks, pci_address
from gpusleuth.schemas.row_encoder import encode_rows

HEADER = {"cluster": "c", "node": "n", "epoch": 1, "seq": 2, "watermark_ms": 3}


@pytest.mark.parametrize(
    "struct",
    [
        *(findings.Stamp, findings.Finding, findings.RankSnapshot, findings.FindingBatch),
        *(verdict.Culprit, verdict.Victims, verdict.Action, verdict.Evidence, verdict.Verdict),
        *(verdict.NodeRanks, verdict.Wait, verdict.Moment, verdict.Scene),
    ],
)
def test_python_types_have_their_schemas_fields(struct):
    names = [field["name"] for field in schema_of(struct.__name__)["fields"]]
    assert list(struct.__struct_fields__) == names


def test_a_node_batch_is_its_header_and_its_signals():
    names = [field["name"] for field in schema_of("NodeBatch")["fields"]]
    assert names == [*batch.BatchHeader.__struct_fields__, *signals()]


def test_the_fingerprint_is_that_of_the_avro_specification():
    # The specification's test vector for "int", little-endian as on the wire.
    assert fingerprint_of("int") == (8247732601305521295).to_bytes(8, "little").hex()


def test_a_newer_writer_is_read_through_its_published_schema():
    newer = copy.deepcopy(schema_of("NodeBatch"))
    newer["fields"].insert(1, {"name": "rack", "type": "string", "default": ""})
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, newer, HEADER | {"rack": "r7"})
    message = b"\xc3\x01" + bytes.fromhex(fingerprint_of(newer)) + buffer.getvalue()
    assert Codec("NodeBatch", lambda _: newer).decode(message).items() >= HEADER.items()
    with pytest.raises(UnknownSchemaError):
        Codec("NodeBatch").decode(message)


@pytest.mark.parametrize("damage", [lambda m: m[:-3], lambda m: m + b"x", lambda m: m[2:]])
def test_a_damaged_message_is_refused(damage):
    codec = Codec("NodeBatch")
    with pytest.raises(DecodeError):
        codec.decode(damage(codec.encode(HEADER)))


@pytest.mark.parametrize("text", ["0000:3b:00", "00000000:3B:00.0", "3b:00.0", "3b000"])
def test_one_gpu_has_one_address(text):
    assert pci_address(text) == "0000:3b:00.0"


def test_nccls_bus_id_keeps_the_domain():
    assert pci_address("c00000") == "000c:00:00.0"


def test_rank_lists():
    assert format_ranks([0, 1, 2, 5, 3]) == "0-2,5,3"
    assert parse_ranks("0-2,5,3") == [0, 1, 2, 5, 3]
    with pytest.raises(ValueError, match="more than"):
        parse_ranks("0-99999999999")


_VALUES = {
    "long": [0, -1, 63, 64, -65, 2**63 - 1, -(2**63)],
    "int": [0, -1, 8191, 8192, 2**31 - 1, -(2**31)],
    "double": [0.0, 3, -1e300, float("inf"), float("nan")],
    "boolean": [True, False],
    "string": ["", "a", "é" * 64, "x" * 9000],
    "array": [[], [0], [300, -2] * 40],
}


@pytest.mark.parametrize("signal", signals())
def test_encoding_by_column_gives_fastavros_bytes(signal):
    chance = random.Random(signal)
    for _ in range(20):
        columns, shared = {"position": range(7)}, {}
        for field in (each for each in signals()[signal] if each.name != "position"):
            cells = chance.choices(_VALUES[field.type] + [None] * field.nullable, k=7)
            if chance.random() < 0.5:
                columns[field.name] = cells
            elif chance.random() < 0.5 or (field.default is None and not field.nullable):
                shared[field.name] = cells[0]
        block, expected = batch.Block(signal, columns, shared), io.BytesIO()
        (array,) = [f["type"] for f in schema_of("NodeBatch")["fields"] if f["name"] == signal]
        fastavro.schemaless_writer(expected, array, list(block.rows()))
        assert encode_rows(block) == expected.getvalue()[1:-1]


@pytest.mark.parametrize("row", [{"pid": 2**31}, {"line": 2**63}, {"text": None}, {"text": 5}])
def test_a_value_that_does_not_fit_its_field_is_refused(row):
    with pytest.raises(ValueError, match=r"does not fit|logs\.text is no string"):
        encode_rows(batch.Block.of_rows("logs", [{"text": "", "channel": "job"} | row]))


def test_a_finding_that_omits_its_defaults_gets_the_same_ones_back():
    sent = findings.FindingBatch(subject="job", findings=[findings.Finding(kind="bare")])
    codec = Codec("FindingBatch")
    assert codec.decode_as(codec.encode(sent), findings.FindingBatch) == sent


def test_a_message_that_is_cut_short_is_called_so():
    codec = Codec("NodeBatch")
    with pytest.raises(DecodeError, match=r"it ends before the record does$"):
        codec.decode(codec.encode(HEADER)[:-3])
