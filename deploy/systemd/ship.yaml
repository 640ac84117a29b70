# /etc/gpusleuth/ship.yaml, on each node. docs/configuration.md has every key.
cluster: default
kafka:
  brokers: kafka-1:9094
  tls: {ca_file: /etc/gpusleuth/ca.pem}
  sasl:
    mechanism: PLAIN
    username: ship
    password: {file: /etc/gpusleuth/kafka-password}
ship:
  listen: "9400"  # 0.0.0.0:9400 for a Prometheus on another machine
  # Give a shared file system to one machine only, or each sends every line.
  # logs: ["/scratch/logs/slurm-*.out"]
  # dumps: ["/scratch/dumps/{job}/nccl_trace_rank_*"]
