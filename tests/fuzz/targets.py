"""Runs the cases of one target: `python -m tests.fuzz.targets TARGET FIRST COUNT FOLDER`.

A case follows from its number alone. Each failure is a line on stdout, and its input a file in
FOLDER. It is a process of its own, since a failure may be an abort or a grab for all memory.
"""

import faulthandler
import gzip
import resource
import signal
import sys
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random

import msgspec

from gpusleuth.schemas.batch import BatchHeader, batch_record
from gpusleuth.schemas.codec import PREFIX_BYTES, DecodeError, own_codec
from gpusleuth.schemas.findings import FindingBatch
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.shippers.masking import Masker
from gpusleuth.shippers.packing import pack
from gpusleuth.shippers.saved import SavedFiles
from tests.fuzz.mutation import mutated
from tests.readers.packing import COMPRESSORS, tar, zipped

SEEDS = Path(__file__).with_name("seeds")
_SAMPLES = Path(__file__).parents[1] / "readers/samples"
_HANG_CPU_S = 5
_MOST_BYTES = 2 << 30
_HEADER = BatchHeader(cluster="c", node="n", epoch=1, seq=0, watermark_ms=1783969354000)


@cache
def seed_files():
    """A name and its content, for every format."""
    dumps = [_SAMPLES / name for name in ("nccl_trace_rank_2", "rank_1.json", "split_rank_3")]
    files = {path.name: path.read_bytes() for path in [*sorted(SEEDS.iterdir()), *dumps]}
    trace = gzip.decompress((_SAMPLES / "profiler/worker0.pt.trace.json.gz").read_bytes())
    two = {name: files[name] for name in ("dmesg.txt", "text.log")}
    files |= {"worker0.pt.trace.json": trace, "a.tar": tar(two), "a.zip": zipped(two)}
    files |= {f"a.tar.{suffix}": pack(files["a.tar"]) for suffix, pack in COMPRESSORS.items()}
    return list(files.items())


def fuzz_readers(number, folder):
    """Whatever a reader makes of a file must be a problem that it reports, or valid records."""
    name, content = seed_files()[number % len(seed_files())]
    path = folder / name
    path.write_bytes(mutated(content, Random(number)))
    yield path
    masker = Masker()
    list(pack([masker.masked(block) for block in chunk] for chunk in SavedFiles([path]).chunks()))


@cache
def _batches():
    chunks = SavedFiles([SEEDS, _SAMPLES / "split_rank_3"]).chunks()
    return [own_codec("NodeBatch").encode(batch_record(_HEADER, chunk)) for chunk in chunks]


def _telemetry(*messages):
    from gpusleuth.stream_jobs.columnar import decode_telemetry
    from gpusleuth.stream_jobs.records import Partition, Record

    records = [Record(Partition("t", 0), n, n, None, value) for n, value in enumerate(messages)]
    return decode_telemetry(own_codec("NodeBatch"), records)


def _damaged(message, number, folder):
    path = folder / "message"
    path.write_bytes(message[:PREFIX_BYTES] + mutated(message[PREFIX_BYTES:], Random(number)))
    return path


def fuzz_batches(number, folder):
    """Both decoders take or refuse it, and the messages beside it come to no harm."""
    sound = _batches()[number % len(_batches())]
    yield (path := _damaged(sound, number, folder))
    with suppress(DecodeError):
        own_codec("NodeBatch").decode(path.read_bytes())
    telemetry, rejected = _telemetry(sound, path.read_bytes(), sound)
    assert [each.record.offset for each in rejected] in ([], [1])
    assert len(telemetry.headers) == 3 - len(rejected)
    for name, alone in _telemetry(sound)[0].frames.items():
        frame = telemetry.frames[name].drop("batch")
        assert frame.head(len(alone)).equals(alone.drop("batch"))
        assert frame.tail(len(alone)).equals(alone.drop("batch"))


@cache
def _records():
    from gpusleuth.demo.pipeline import INCIDENTS
    from gpusleuth.detectors.engine import judge_saved
    from gpusleuth.detectors.node_stage import NodeStage
    from gpusleuth.detectors.settings import DetectSettings

    verdicts = judge_saved(SavedFiles(INCIDENTS[:1]).chunks(), DetectSettings(), "c")
    header = msgspec.structs.replace(_HEADER, replay="r", final=True)
    blocks = [block for chunk in SavedFiles([SEEDS]).chunks() for block in chunk]
    telemetry, _ = _telemetry(own_codec("NodeBatch").encode(batch_record(header, blocks)))
    findings = list(NodeStage(DetectSettings()).process(telemetry))
    assert verdicts and findings
    return [(Verdict, verdicts[0]), *((FindingBatch, batch) for batch in findings[:3])]


def fuzz_records(number, folder):
    kind, record = _records()[number % len(_records())]
    codec = own_codec(kind.__name__)
    yield (path := _damaged(codec.encode(record), number, folder))
    with suppress(DecodeError):
        codec.decode_as(path.read_bytes(), kind)


TARGETS = {"readers": fuzz_readers, "batches": fuzz_batches, "records": fuzz_records}


class Hang(BaseException):
    pass


def _give_up(*_):
    raise Hang(f"over {_HANG_CPU_S} s of CPU")


def main(target, first, count, folder):
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGVTALRM, _give_up)
    for number in range(int(first), int(first) + int(count)):
        Path(folder, "last case").write_text(str(number))
        case = TARGETS[target](number, Path(folder))
        path = next(case)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _HANG_CPU_S)
            next(case, None)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a Rust panic is no Exception
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if "site-packages" not in frame.filename]
            where = " < ".join(f"{Path(f.filename).name}:{f.lineno}" for f in own[:-4:-1])
            kept = path.rename(path.with_name(f"{number}-{path.name}"))
            print(f"{kept.name} {where} {type(error).__name__}: {str(error)[:120]!r}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
