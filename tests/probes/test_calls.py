"""CUDA calls through real uprobes, on the stand-ins and on NVIDIA's own libraries."""

import shutil
from collections import Counter

import pytest

from gpusleuth.shippers.live.samplers.probes import anomalies, attachments, follower
from gpusleuth.shippers.live.samplers.probes.functions import COOKIES, FUNCTIONS, Group, function_of
from tests.probes.libraries import SOURCES, compile_c
from tests.probes.rig import loading
from tests.services.processes import wait_until

MODES = ["auto", "perf"]


def histogram_of(rig, function):
    summed = Counter()
    for row in rig.rows["cuda_calls"]:
        summed.update(dict(enumerate(row["histogram"])) if row["function"] == function else {})
    return +summed


def test_slow_calls_do_not_crowd_out_a_failed_one(rig, standins):
    traced = rig(is_exact=True)
    traced.puppet.run(f"""{loading(standins)}
for call in (rt.cudaStreamSynchronize, cu.cuCtxSynchronize, rt.cudaLaunchKernel):
    cu.standin_delay(0), call(), cu.standin_delay(1_100_000), repeat(6, call)
cu.standin_delay(0), cu.standin_result(2), rt.cudaMalloc(byref(c_void_p()), 777)
""")
    assert traced.totals("failed") == {"cudaMalloc": 1}
    assert [row["function"] for row in traced.rows["slow_calls"] if row["result"]] == ["cudaMalloc"]


@pytest.mark.parametrize("mode", MODES)
def test_exact_counts_bytes_and_buckets(rig, standins, mode):
    traced = rig(mode=mode, is_exact=True)
    # Loaded and called in one breath: the first call must not get ahead of the probes.
    traced.puppet.run(f"""{loading(standins)}
threads = [in_thread(repeat, 5000, rt.cudaLaunchKernel) for _ in range(3)]
repeat(7, cu.cuLaunchKernel), repeat(4, cu.cuLaunchKernel_ptsz), repeat(2, cu.cuLaunchKernelEx)
[thread.join() for thread in threads]
repeat(3, rt.cudaMemcpyAsync, 0, 0, 1000, 1), rt.cudaMemcpyAsync(0, 0, 50, 2)
rt.cudaMemcpy2D(0, 0, 0, 0, 20, 30, 3), cu.cuMemcpyDtoHAsync_v2_ptsz(0, 0, 9)
kept, freed = c_void_p(), c_void_p()
rt.cudaMalloc(byref(kept), c_size_t(5 << 32)), rt.cudaMalloc(byref(freed), 4096), rt.cudaFree(freed)
cu.standin_delay(140_000), repeat(200, rt.cudaStreamSynchronize)
cu.standin_delay(2_200_000), repeat(21, cu.cuCtxSynchronize)
cu.standin_delay(0), cu.standin_result(2), rt.cudaMalloc(byref(freed), 777)
""")
    assert traced.totals() == {
        "cudaLaunchKernel": 15_000,
        "cuLaunchKernel": 11,
        "cuLaunchKernelEx": 2,
        "cudaMemcpyAsync": 4,
        "cudaMemcpy2D": 1,
        "cuMemcpyDtoHAsync": 1,
        "cudaMalloc": 3,
        "cudaFree": 1,
        "cudaStreamSynchronize": 200,
        "cuCtxSynchronize": 21,
    }
    rows = traced.rows["cuda_calls"]
    assert {(r["function"], r["direction"], r["bytes"]) for r in rows if r["bytes"]} == {
        ("cudaMemcpyAsync", "h2d", 3000),
        ("cudaMemcpyAsync", "d2h", 50),
        ("cudaMemcpy2D", "d2d", 600),
        ("cuMemcpyDtoHAsync", "d2h", 9),
        ("cudaMalloc", None, (5 << 32) + 4096),
        ("cudaFree", None, 4096),
    }
    assert traced.totals("failed") == {"cudaMalloc": 1}
    assert not any(row["estimated"] for row in rows)
    # A busy machine can only lengthen a call, so the lowest bucket is the one to be sure of.
    assert min(histogram_of(traced, "cudaStreamSynchronize")) == 17
    assert min(histogram_of(traced, "cuCtxSynchronize")) == 21
    assert histogram_of(traced, "cudaLaunchKernel").total() == 15_000
    (failure,) = [row for row in traced.rows["slow_calls"] if row["result"]]
    assert (failure["function"], failure["result"], failure["bytes"]) == ("cudaMalloc", 2, 777)


@pytest.mark.parametrize("name", ["cudart12", "cudart13"])
def test_every_variant_in_nvidias_runtime_is_counted_once(rig, nvidia, name):
    traced = rig(is_exact=True)
    symbols = [symbol for symbol in COOKIES if symbol.startswith("cuda")]
    called = traced.puppet.run(f"""rt = CDLL({str(nvidia(name))!r})
answer = [symbol for symbol in {symbols} if hasattr(rt, symbol)]
for symbol in [*answer, "__cudaLaunchKernel"]:
    repeat(3, getattr(rt, symbol), *[byref((c_char * 999)())] + [None] * 9)
""")
    expected = Counter(function_of(COOKIES[symbol]).name for symbol in called * 3)
    assert len(called) > 60
    assert traced.totals() == expected + Counter({"cudaLaunchKernel": 3})


def test_every_runtime_function_that_is_listed_exists(puppet, nvidia):
    names = [each.name for each in FUNCTIONS if each.name.startswith(("cuda", "nccl"))]
    paths = [str(nvidia(name)) for name in ("cudart12", "cudart13", "nccl")]
    unknown = puppet().run(f"""libraries = list(map(CDLL, {paths}))
answer = [name for name in {names} if not any(hasattr(each, name) for each in libraries)]""")
    assert unknown == []


def test_children_and_static_programs_are_counted_from_their_first_call(rig, tmp_path):
    main = tmp_path / "main.c"
    main.write_text("int cudaLaunchKernel(); int main() { return cudaLaunchKernel() + 3; }")
    sources = main, SOURCES / "runtime.c", SOURCES / "driver.c"
    program = compile_c(tmp_path / "static", "-static", *sources)
    traced = rig(is_exact=True)
    traced.puppet.run(f"os.system('{program}; {program}')")
    assert traced.totals() == {"cudaLaunchKernel": 2}
    events = traced.rows["process_events"]
    assert [e["exit_code"] for e in events if e["name"] == "static" and e["kind"] == "exited"] == [
        3,
        3,
    ]


def test_a_deleted_library_in_a_container_is_found(rig, puppet, standins, tmp_path):
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    process = puppet(["unshare", "--mount", "--pid", "--fork", "--kill-child"])
    process.run(f"""
os.system("mount -t tmpfs none {tmp_path} && cp {standins}/libcuda.so.1 {tmp_path}")
cu = CDLL("{tmp_path}/libcuda.so.1")
os.remove("{tmp_path}/libcuda.so.1")""")
    traced = rig(process)
    assert process.run("repeat(5, cu.cuCtxSynchronize); answer = os.getpid()") == 1
    assert traced.totals() == {"cuCtxSynchronize": 5}
    assert traced.rows["cuda_calls"][0]["pid"] > process.pid


def test_a_call_is_reported_while_it_hangs(rig, puppet, standins):
    process = puppet()
    process.run(loading(standins))
    traced = rig(process)
    process.run("cu.standin_stick(1); waiter = in_thread(rt.cudaStreamSynchronize)")
    first = traced.until("cuda_calls")
    later = traced.until("cuda_calls")
    assert (first["function"], first["count"]) == ("cudaStreamSynchronize", 0)
    assert later["in_flight_ns"] > first["in_flight_ns"] > 0
    process.run("cu.standin_stick(0); waiter.join()")
    ended = traced.until("cuda_calls", lambda row: row["count"])
    assert ended["max_ns"] >= later["in_flight_ns"]
    assert ended.get("in_flight_ns") is None
    (slow,) = traced.rows["slow_calls"]
    assert (slow["tid"], slow["duration_ns"]) == (first["tid"], ended["total_ns"])
    assert "(libffi" in slow["frames"] or "(_ctypes" in slow["frames"]


def test_launches_are_sampled_and_then_traced_in_full_while_they_are_slow(
    multi, rig, puppet, standins, monkeypatch
):
    monkeypatch.setattr(follower, "_BETWEEN_TRACED_WINDOWS_S", (0.1, 0.15))
    process = puppet()
    process.run(
        f"{loading(standins)}\ncu.standin_delay(20_000); in_thread(forever, rt.cudaLaunchKernel)"
    )
    with monkeypatch.context() as calm:  # a busy machine is an anomaly too
        calm.setattr(anomalies.Anomaly, "begin", lambda *_: None)
        traced = rig(process)
        for _ in range(5):
            row = traced.until("cuda_calls", lambda row: row["estimated"])
            assert row["count"] > sum(row["histogram"]) > 0
    process.run("cu.standin_delay(900_000)")
    row = traced.until("cuda_calls", lambda row: not row["estimated"])
    assert abs(row["count"] - sum(row["histogram"])) <= 1
    stack = traced.until("stacks", lambda row: "forever" in row["frames"])
    assert (stack["source"], stack["pid"]) == ("probes", process.pid)


def test_with_perf_events_launches_are_probed_only_during_an_anomaly(rig, puppet, standins):
    process = puppet()
    process.run(f"""cu = CDLL("{standins}/libcuda.so.1")
def step(): cu.cuLaunchKernel(), time.sleep(0.005), cu.cuCtxSynchronize()
in_thread(forever, step)""")
    traced = rig(process, mode="perf")
    for _ in range(5):
        traced.until("cuda_calls")
    if not any(row["total_ns"] > 3e7 for row in traced.rows["host_delays"]):
        assert traced.totals().keys() == {"cuCtxSynchronize"}
    process.run("cu.standin_delay(20_000_000)")
    assert not traced.until("cuda_calls", lambda row: row["family"] == "launch")["estimated"]


def test_a_family_that_gets_hot_is_sampled_too(multi, rig, puppet, standins, monkeypatch):
    monkeypatch.setattr(follower, "_BETWEEN_TRACED_WINDOWS_S", (0.1, 0.15))
    process = puppet()
    process.run(f"{loading(standins)}\nin_thread(forever, rt.cudaMemcpyAsync, 0, 0, 10, 1)")
    # A window that opens within a call sees the driver's half of that one call.
    row = rig(process).until(
        "cuda_calls", lambda row: row["estimated"] and row["function"] == "cudaMemcpyAsync"
    )
    assert row["bytes"] == pytest.approx(10 * row["count"], rel=0.01)


def test_a_return_that_was_missed_hides_no_later_call(rig, puppet, standins):
    process = puppet()
    process.run(loading(standins))
    traced = rig(process, is_exact=True)
    probes = traced.probes._session.follower.processes[process.pid].probes
    process.run("""cu.standin_stick(1)
def work(): cu.cuLaunchKernel(), [*map(lambda _: rt.cudaMemcpyAsync(), [1])]
worker = in_thread(work)""")
    traced.until("cuda_calls")
    probes.time_only(probes.open_groups - {0})
    process.run("time.sleep(0.3); cu.standin_stick(0); worker.join()")
    assert traced.totals() == {"cudaMemcpyAsync": 1}


def test_where_return_probes_are_unsafe_calls_are_only_counted(rig, standins, monkeypatch):
    monkeypatch.setattr(attachments, "may_probe_returns", lambda pid: False)
    traced = rig(is_exact=True)
    traced.puppet.run(f"{loading(standins)}\nrepeat(9, cu.cuCtxSynchronize)")
    assert (traced.totals(), traced.totals("total_ns")) == ({"cuCtxSynchronize": 9}, {})
    assert "not timed" in traced.rows["source_statuses"][-1]["problem"]


def test_a_flood_of_failures_is_counted_whole_and_sent_in_part(rig, standins):
    traced = rig(is_exact=True)
    traced.puppet.run(
        f"{loading(standins)}\ncu.standin_result(700); repeat(20_000, cu.cuGraphLaunch)"
    )
    assert traced.totals("failed") == {"cuGraphLaunch": 20_000}
    assert 10 <= len(traced.rows["slow_calls"]) < 200


def test_what_the_kernel_has_no_room_for_is_counted(rig, standins):
    traced = rig(is_exact=True)
    traced.puppet.run(f"""{loading(standins)}
cu.standin_result(700)
for _ in range(200): in_thread(repeat, 10, cu.cuGraphLaunch).join()""")
    traced.read()
    status = traced.rows["source_statuses"][-1]
    assert "no room for some slow calls" in status["problem"]
    assert status["dropped"] + len(traced.rows["slow_calls"]) == 2000


def test_a_traced_commands_libraries_are_probed_with_no_pause(rig, standins, monkeypatch):
    monkeypatch.setattr(follower, "_BETWEEN_LOOKS_S", 3600)
    traced = rig()
    probes = traced.probes._session.follower.processes[traced.puppet.pid].probes
    # No read comes between, so only the follower's own thread can have attached them.
    traced.puppet.run(f"CDLL('{standins}/libcuda.so.1')")
    wait_until(lambda: Group.SYNC in probes.gates)
    traced.puppet.run(f"CDLL('{standins}/libnccl.so.2')")
    wait_until(lambda: Group.NCCL in probes.gates)
