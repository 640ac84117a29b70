from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="network_retransmit",
    title="A process slows down while its TCP connections lose packets",
    severity="warning",
    depth=Depth.SLOW + 1,
    remedy=Remedy(
        "inspect_node",
        "Find which connections retransmit, and check the drops on that interface and its switch"
        " port. If they are NCCL's, check that it was meant to use sockets. Drain nothing yet.",
        command="ssh {node} ss -tinp",
    ),
    runbook="""\
1. `ss -tinp` shows `retrans` for each connection, and so the peer.
2. Look for drops and errors in `ip -s link` and `ethtool -S` at both ends, and for unequal MTUs.
3. With `NCCL_DEBUG=INFO`, `NET/Socket` in the log means that NCCL is not using RDMA.
4. Retransmits are counted, not timed. If the job stays slow after they stop, look elsewhere.""",
    explain=explainer("network_retransmit"),
)
