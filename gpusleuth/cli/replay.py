"""`gpusleuth replay`"""

from gpusleuth.cli.options import Brokers, ConfigFile, SavedPaths, log_to_stderr


def replay(paths: SavedPaths, brokers: Brokers = None, config_file: ConfigFile = None) -> None:
    """Send saved logs and dumps through Kafka. Their verdicts are marked as replayed.

    While Kafka is unreachable it waits and retries; Ctrl-C gives up.
    """
    from gpusleuth.config import load_config
    from gpusleuth.report.inputs import describe_inputs, print_problems, require_something_read
    from gpusleuth.report.progress import reading_progress
    from gpusleuth.shippers.replay import replay_files

    config = load_config(config_file, {"kafka.brokers": brokers})
    log_to_stderr()
    with reading_progress() as on_progress:
        replay_id, inputs = replay_files(paths, config.kafka, config.cluster, on_progress)
    print_problems(inputs)
    require_something_read(inputs)
    print(f"Sent {describe_inputs(inputs)} as replay {replay_id}.")
    print("`gpusleuth verdicts` shows what the stream makes of them.")
