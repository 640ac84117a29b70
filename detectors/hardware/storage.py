"""What the machines' kernels say of file servers and disks."""

import re
from collections import defaultdict
from collections.abc import Iterable

from gpusleuth.detectors.hardware.machines import machine_of
from gpusleuth.detectors.signature import Signature
from gpusleuth.schemas.findings import Finding

_SHARED_MEMORY_CODE = re.compile(r"multiprocessing/(?:synchronize|shared_memory|heap)\.py")
_TARGET = r"(?P<variant>[\w.-]{1,40}-(?:OST|MDT)[0-9a-f]{4})"
_LUSTRE = r"Lustre(?:Error)?: .{0,200}?"

KERNEL_SIGNATURES = (
    Signature(
        "storage_outage",
        (") was lost; in progress", "client was evicted by"),
        rf"{_LUSTRE}(?:Connection to|client was evicted by) {_TARGET}",
        printed_by="kernel",
    ),
    Signature(
        "storage_back",
        ("Connection restored to",),
        rf"Lustre: {_TARGET}\S* Connection restored",
        printed_by="kernel",
    ),
    Signature(
        "storage_outage",
        (" not responding", "error: fileid changed"),
        r"(?:nfs|NFS): server (?P<variant>[\w.:-]+) (?:not responding|error: fileid changed)",
        printed_by="kernel",
    ),
    Signature(
        "storage_back",
        ("nfs: server ",),
        r"nfs: server (?P<variant>[\w.:-]+) OK",
        printed_by="kernel",
    ),
    Signature(
        "storage_outage",
        ("libceph: ", "ceph: mds"),
        r"(?:lib)?ceph: (?P<variant>(?:mds|osd)\d+) (?:hung|reconnect denied|rejected session)",
        printed_by="kernel",
    ),
    Signature(
        "storage_outage",
        ("unmounted by the system", "xpelled from", "MMFS_SYSTEM_UNMOUNT"),
        r".{0,80}?(?:File System (?P<variant>\S+) unmounted by the system"
        r"|(?:[Tt]his node|We) (?:was|were|is being|ha(?:s|ve) been) expelled from"
        r"|Error=MMFS_SYSTEM_UNMOUNT)",
        printed_by="system",
    ),
    Signature(
        "disk_error",
        (" error, dev ",),
        r"(?:\w+: )?(?:I/O|critical (?:medium|target)) error, dev"
        r" (?P<variant>nvme\d+\w*|sd[a-z]+\d*|md\d+), sector",
        printed_by="kernel",
    ),
    Signature(
        "disk_lost",
        (
            *("Removing after probe failure", "aborting reset", "after reset failure"),
            *("Remounting filesystem read-only", "hutting down filesystem"),
        ),
        r"nvme (?P<variant>nvme\d+): (?:Removing after probe failure|Device not ready; aborting"
        r"|Disabling device after reset failure)"
        r"|(?:EXT4-fs|XFS) \((?!loop|nbd|rbd)(?P<variant__2>[\w-]+)\): "
        r"(?:Remounting filesystem read-only|.{0,200}I/O Error.{0,200}[Ss]hutting down filesystem)",
        printed_by="kernel",
    ),
)


def is_in_shared_memory(error: Finding) -> bool:
    """Whether a "No space left on device" is of /dev/shm, which is no disk."""
    if "No space left" not in error.text:
        return False
    in_text = any(word in error.text for word in ("/dev/shm", "</torch_", "shared memory"))
    return in_text or bool(_SHARED_MEMORY_CODE.search(str(error.details.get("frame"))))


def by_machine(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    groups = defaultdict(list)
    for found in findings:
        groups[machine_of(found)].append(found)
    return groups


def has_ended(outage: Finding, recoveries: Iterable[Finding]) -> bool:
    return any(
        (back.source, back.node, back.variant) == (outage.source, outage.node, outage.variant)
        and (back.count >= outage.count or "Lustre" in back.text)
        and back.position > outage.position
        for back in recoveries
    )
