-- What `act` and the people who control it have done. An entry that is sent again replaces itself.
CREATE TABLE IF NOT EXISTS actions_raw (
    id String,
    time_ms Int64,
    cluster LowCardinality(String),
    kind LowCardinality(String),
    outcome LowCardinality(String),
    incident String,
    target String,
    detail String CODEC(ZSTD(1)),
    done_by String,
    ingested DateTime64(3, 'UTC') MATERIALIZED now64(3)
)
ENGINE = ReplacingMergeTree
ORDER BY (cluster, id)
TTL toDateTime(ingested) + INTERVAL 400 DAY;

CREATE VIEW IF NOT EXISTS actions AS
SELECT
    fromUnixTimestamp64Milli(time_ms, 'UTC') AS time,
    cluster, kind, outcome, target, incident, detail, done_by, id
FROM actions_raw FINAL
ORDER BY time, id;
