# /etc/gpusleuth/server.yaml, for stream and act. docs/configuration.md has every key.
cluster: default
kafka:
  brokers: kafka-1:9094
  tls: {ca_file: /etc/gpusleuth/ca.pem}
  sasl:
    mechanism: PLAIN
    username: gpusleuth
    password: {file: /etc/gpusleuth/server-kafka-password}
store:
  location: https://clickhouse:8443
  username: gpusleuth
  password: {file: /etc/gpusleuth/store-password}
stream:
  listen: "9401"
detect:
  scheduler: slurm
act:
  listen: "9402"
  # receivers:
  #   oncall:
  #     pagerduty: {routing_key: {file: /etc/gpusleuth/pagerduty-key}}
  drain:
    scheduler: slurm
    dry_run: true
