"""`gpusleuth demo`"""

import signal
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from gpusleuth.cli.options import AsJson, require_server_extra

_STAYING = """\
The demo stays up until Ctrl-C. In another terminal, try:
  gpusleuth verdicts
  gpusleuth sql "SELECT node, line, text FROM logs WHERE text LIKE '%Xid%79%'"
  gpusleuth replay --brokers {brokers} YOUR_FOLDER"""


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def demo(
    stay: Annotated[bool, typer.Option("--stay", help="Leave it up for sql and verdicts.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run recorded incidents through a broker, both Faust stages and ClickHouse, all embedded."""
    require_server_extra("demo")
    from gpusleuth.demo.pipeline import running_pipeline
    from gpusleuth.report.document import print_document
    from gpusleuth.report.inputs import describe_inputs
    from gpusleuth.report.terminal import print_verdicts

    # So that the worker and the store are cleaned up however the demo is asked to end.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    _say("Starting an embedded broker, both Faust stages and ClickHouse (chDB).")
    with running_pipeline(findable=stay) as pipeline:
        inputs = pipeline.replay_incidents()
        _say(f"Sent {describe_inputs(inputs)}: a PyTorch hang and a GPU failure.")
        verdicts = pipeline.wait_for_verdicts()
        _say("The verdicts, as read back from ClickHouse:\n")
        if as_json:
            print_document(verdicts, inputs)
        else:
            print_verdicts(verdicts)
        sys.stdout.flush()
        if stay:
            with suppress(KeyboardInterrupt):
                _say(_STAYING.format(brokers=pipeline.kafka.brokers))
                while True:
                    pipeline.require_worker()
                    time.sleep(1)
