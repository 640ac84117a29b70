# An example for a Prometheus outside Kubernetes. The rules know these job names.
global:
  scrape_interval: 30s
  evaluation_interval: 30s
rule_files: [rules.yml]
scrape_configs:
  - job_name: gpusleuth-ship
    static_configs: [{targets: ["127.0.0.1:9400"]}]
  - job_name: gpusleuth-stream
    static_configs: [{targets: ["127.0.0.1:9401"]}]
  - job_name: gpusleuth-act
    static_configs: [{targets: ["127.0.0.1:9402"]}]
