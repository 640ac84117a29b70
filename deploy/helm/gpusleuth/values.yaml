# gpusleuth's own configuration, as in docs/configuration.md. Each part gets only its sections:
# the nodes never see `store` or `act`. A secret is {file: /etc/gpusleuth/secrets/KEY}, where KEY
# is in that part's existingSecret.
config:
  cluster: default
  kafka:
    brokers: ""  # required
  store:
    location: ""  # required, unless only the shipper is installed
  ship:
    kubernetes: true
    logs:
      - /var/log/pods/*/*/*.log
  detect:
    scheduler: kubernetes
  act:
    drain:
      scheduler: kubernetes
      dry_run: true  # act gets the right to cordon only when this is false

# For stream and act. No image is published: build and push your own.
image:
  repository: gpusleuth
  tag: ""  # by default the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

ship:
  enabled: true
  image:
    repository: gpusleuth-ship
    tag: ""
    pullPolicy: IfNotPresent
  existingSecret: ""
  kafkaUser: ""  # replaces config.kafka.sasl.username
  # Only a privileged container may open /dev/kmsg. Otherwise the kernel's lines come from the
  # node's journal, so a node without journald needs this.
  privileged: false
  # For exporters on localhost, and the node's own TCP and RoCE interface counters.
  hostNetwork: false
  # Gives the pod NVML without claiming a GPU. "" where NVIDIA's runtime is the default.
  runtimeClassName: nvidia
  # Positions and the spool, on the node. Each release needs its own.
  stateDir: /var/lib/gpusleuth
  port: 9400
  maxUnavailable: 10%
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    # A dump's parser may take 2 GiB. No CPU limit: a throttled shipper looks like a silent node.
    limits: {memory: 2560Mi}
  nodeSelector:
    nvidia.com/gpu.present: "true"  # the GPU Operator's label; null removes it
  tolerations:
    - operator: Exists  # a node in trouble is the one to hear from
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []

stream:
  enabled: true
  replicas: 1
  existingSecret: ""
  kafkaUser: ""
  port: 9401
  resources:  # for 4,096 GPUs a worker
    requests: {cpu: 500m, memory: 1536Mi}
    limits: {memory: 3Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []

act:
  enabled: true
  replicas: 1  # more stand by
  existingSecret: ""
  kafkaUser: ""
  port: 9402
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []

# ConfigMaps for Grafana's sidecar.
dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}
  annotations: {}

# A PodMonitor and a PrometheusRule, for the Prometheus Operator.
prometheus:
  enabled: false
  labels: {}  # whatever your Prometheus selects by
  runbookUrl: docs/runbooks.md  # where your people can read that page
