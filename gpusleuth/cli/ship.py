"""`gpusleuth ship`: the node agent."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from gpusleuth.cli.options import Brokers, ConfigFile, ListenAt, Logs, Scrape, log_to_stderr


def ship(
    config_file: ConfigFile = None,
    brokers: Brokers = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="This node's name. Default: the host name.")
    ] = None,
    logs: Logs = None,
    dumps: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Flight Recorder dumps to pick up. Repeatable."),
    ] = None,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="For positions and the spool.")
    ] = None,
    no_kernel_log: Annotated[
        bool, typer.Option("--no-kernel-log", help="Do not read /dev/kmsg.")
    ] = False,
    no_journal: Annotated[
        bool, typer.Option("--no-journal", help="Do not read the systemd journal.")
    ] = False,
    no_ranks: Annotated[
        bool, typer.Option("--no-ranks", help="Do not watch this node's ranks.")
    ] = False,
    no_probes: Annotated[bool, typer.Option("--no-probes", help="Load no eBPF probes.")] = False,
    no_gpus: Annotated[bool, typer.Option("--no-gpus", help="Do not sample NVML.")] = False,
    no_host: Annotated[
        bool, typer.Option("--no-host", help="Do not sample pressure, InfiniBand and PCIe.")
    ] = False,
    scrape: Scrape = None,
    otlp: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Accept OTLP/HTTP logs and metrics."),
    ] = None,
    listen: ListenAt = None,
) -> None:
    """Send this node's logs, dumps, CUDA calls and device and host samples to Kafka.

    A PATTERN is a quoted glob that may hold ** and the placeholders {job}, {rank}, {attempt} and
    {node}, as in '/scratch/*/logs/{job}/rank{rank}.log'.
    """
    from gpusleuth.config import load_config
    from gpusleuth.monitoring import monitoring
    from gpusleuth.shippers.agent import Agent
    from gpusleuth.shippers.live.footprint import share_one_heap

    flags = {
        "kafka.brokers": brokers,
        "ship.node": node,
        "ship.logs": logs or None,
        "ship.dumps": dumps or None,
        "ship.state_dir": state_dir,
        "ship.kernel_log": False if no_kernel_log else None,
        "ship.journal": False if no_journal else None,
        "ship.ranks": False if no_ranks else None,
        "ship.probes": "off" if no_probes else None,
        "ship.gpus": False if no_gpus else None,
        "ship.host": False if no_host else None,
        "ship.scrape": scrape or None,
        "ship.otlp.listen": otlp,
        "ship.listen": listen,
    }
    config = load_config(config_file, flags)
    log_to_stderr()
    share_one_heap()
    agent = Agent(config.ship, config.kafka, config.cluster)
    with closing(agent), monitoring(config.ship.listen, agent.vitals):
        agent.run()
