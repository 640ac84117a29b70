"""`gpusleuth stream`"""

import logging
import os

from gpusleuth.cli.options import (
    Brokers,
    ConfigFile,
    ListenAt,
    StoreLocation,
    log_to_stderr,
    require_server_extra,
)
from gpusleuth.report.text import say
from gpusleuth.schemas.errors import UserError

log = logging.getLogger(__name__)


def stream(
    config: ConfigFile = None,
    brokers: Brokers = None,
    store: StoreLocation = None,
    listen: ListenAt = None,
) -> None:
    """Run a worker that turns the fleet's telemetry into verdicts.

    It reads Kafka, stores raw events and verdicts in ClickHouse, and publishes verdicts. Start
    more workers to share the partitions. It runs until SIGTERM or Ctrl-C.
    """
    require_server_extra("stream")

    from gpusleuth.stream_jobs import tuning

    tuning.keep_freed_memory()

    import asyncio

    from gpusleuth.config import load_config
    from gpusleuth.monitoring import monitoring

    flags = {"kafka.brokers": brokers, "store.location": store, "stream.listen": listen}
    settings = load_config(config, flags)
    log_to_stderr()
    # Faust, aiokafka and the HTTP client would each report an outage again at every attempt.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)

    from gpusleuth.stream_jobs.worker import Worker

    tuning.collect_garbage_rarely()
    status = 0
    try:
        worker = Worker(settings.kafka, settings.store, settings.stream, settings.detect)
        with monitoring(settings.stream.listen, worker.vitals):
            asyncio.new_event_loop().run_until_complete(worker.run())
    except UserError as error:
        say(str(error))
        status = 2
    except BaseException:
        log.exception("the worker crashed")
        status = 1
    # Python would wait for threads that an unreachable broker or database can hold for minutes.
    os._exit(status)
