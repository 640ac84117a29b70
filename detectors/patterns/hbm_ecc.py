from collections.abc import Iterator

from gpusleuth.detectors.hardware.device_errors import reported
from gpusleuth.detectors.hardware.fault import Fault, Proof
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.readings import Readings, diagnosed_faults, gauge_faults, gpus
from gpusleuth.detectors.hardware.xids import by_device, xid_faults
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import AMDGPU
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import name_gpu

_WATCH = Remedy(
    "watch", "Reset the GPU when it is next idle, and drain the node if memory errors follow."
)
_BEYOND_RESET = Remedy(
    "drain_node",
    "Drain the node and run the vendor's diagnostic: a reset does not mend a failed remapping."
    " Restart the job from a checkpoint written before the error.",
    drain=True,
)
_REMAP_FAILED_XID = "64"
_CORRECTED_STORM = 1000


def _from_counters(gpu: Readings) -> Fault | None:
    if gpu.latest("remap_failed"):
        what = "has a memory row that could not be remapped"
        fault = gpu.fault(what, "remap_failed", "row remapping has failed")
        fault.remedy = _BEYOND_RESET
        return fault
    what = "has uncorrectable ECC errors"
    counters = {"ecc_uncorrected": "uncorrectable errors", "remapped_uncorrected": "remapped rows"}
    for counter, words in counters.items():
        if (growth := gpu.growth(counter)) and growth.amount:
            return gpu.fault(what, counter, f"{words} {growth}")
    errors = int(gpu.number("ecc_uncorrected") or 0)
    if gpu.latest("remap_pending"):
        proof = Proof.ITSELF if errors or gpu.number("remapped_uncorrected") else Proof.A_FAILURE
        what = "has a bad memory row that stays in use until a reset"
        return gpu.fault(what, "remap_pending", "a row remapping is pending", proof)
    if errors:
        proof = Proof.A_FAILURE if gpu.growth("ecc_uncorrected") else Proof.NO_ALIBI
        figures = f"{errors:,} uncorrectable since the driver was loaded"
        return gpu.fault(what, "ecc_uncorrected", figures, proof)
    if (growth := gpu.growth("ecc_corrected")) and growth.exceeds(_CORRECTED_STORM, 1000):
        fault = gpu.fault("corrects many memory errors", "ecc_corrected", f"their count {growth}")
        fault.severity, fault.remedy = "info", _WATCH
        return fault
    return None


def find_faults(machines: Machines) -> Iterator[Fault]:
    for fault in xid_faults(machines, "hbm_ecc"):
        fault.remedy = _WATCH if fault.severity == "info" else None
        if any(found.variant == _REMAP_FAILED_XID for found in fault.findings):
            fault.remedy = _BEYOND_RESET
        yield fault
    errors = [f for f in machines.of("amd_uncorrectable") if f.variant.lower() == "umc"]
    for findings in by_device(machines, [*errors, *machines.of("amd_bad_memory")]):
        gpu = machines.gpu_of(findings[0])
        yield Fault(f"{name_gpu(gpu)} has an uncorrectable memory error", gpu, findings)
    yield from filter(None, map(_from_counters, gpus(machines)))
    yield from gauge_faults(machines, "hbm_ecc")
    yield from diagnosed_faults(machines, "hbm_ecc")


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    return reported(job, "cuda_ecc_error", "an uncorrectable ECC error")


PATTERN = Pattern(
    id="hbm_ecc",
    title="A GPU's memory has an error that ECC could not correct",
    severity="critical",
    depth=Depth.HARDWARE + 3,
    remedy=Remedy(
        "reset_gpu",
        "Drain the node and reset the GPU, so that it remaps the bad row. Restart the job from a"
        " checkpoint written before the error.",
        drain=True,
    ),
    runbook="""\
1. Drain the node, stop every process on the GPU, and run `nvidia-smi --gpu-reset -i ADDRESS`.
2. Check `nvidia-smi -q -d ROW_REMAPPER`. Nothing may be pending, and no remapping may have failed.
3. Run `dcgmi diag -r 3` before the node takes jobs again.
4. Return the GPU if remapping failed (Xid 64), or if the errors come back.""",
    signatures=(
        Signature(
            "cuda_ecc_error",
            ("uncorrectable ECC error", "ECC_UNCORRECTABLE", "ECCUncorrectable", "ECCNotCorrect"),
            r"uncorrectable ECC error (?:encountered|detected)|_ECC_UNCORRECTABLE"
            r"|ErrorECC(?:Uncorrectable|NotCorrectable)",
        ),
        Signature(
            "cuda_ecc_error",
            ("reason :ECC",),
            r"HW Exception by GPU node-\d+ .*reason :ECC",
        ),
        Signature(
            "amd_bad_memory",
            ("poison consumption", "Poison is consumed", "aved bad pages"),
            AMDGPU + r"(?:.*RAS poison consumption|Poison is consumed"
            r"|.*[Ss]aved bad pages \d+ reaches threshold)",
            printed_by="kernel",
        ),
    ),
    explain=explain,
    find_faults=find_faults,
)
