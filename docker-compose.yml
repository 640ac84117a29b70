# Kafka, ClickHouse, the worker, act and Grafana on one machine, with ports on 127.0.0.1 only.
#
#   make .env                        # the passwords
#   docker compose up --build --wait
#   docker compose run --rm demo     # replays two incidents
#
# See docs/deployment.md.
name: gpusleuth

x-gpusleuth: &gpusleuth
  build: {context: ., target: server}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

x-connections: &connections
  GPUSLEUTH_CLUSTER: ${GPUSLEUTH_CLUSTER:-default}
  GPUSLEUTH_KAFKA__BROKERS: kafka:19092
  GPUSLEUTH_STORE__LOCATION: http://clickhouse:8123
  GPUSLEUTH_STORE__USERNAME: gpusleuth
  GPUSLEUTH_STORE__PASSWORD: ${CLICKHOUSE_PASSWORD:?run make .env}

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    environment:
      CLUSTER_ID: Z3B1c2xldXRoLWxvY2FsLg
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      # A client goes on to the address that the broker advertises, so each side has a listener.
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # The stream job creates its topics, each with the right retention and compaction.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 15s
      retries: 5
      start_period: 60s

  clickhouse:
    image: clickhouse/clickhouse-server:26.8.36.3
    restart: unless-stopped
    ports:
      - 127.0.0.1:8123:8123
    environment:
      CLICKHOUSE_USER: gpusleuth
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?run make .env}
      CLICKHOUSE_READER_PASSWORD: ${CLICKHOUSE_READER_PASSWORD:?run make .env}
    ulimits:
      nofile: 262144
    volumes:
      - clickhouse:/var/lib/clickhouse
      # Only the file: the image writes its own user into that folder.
      - ./deploy/clickhouse/reader.xml:/etc/clickhouse-server/users.d/reader.xml:ro
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=/dev/null, "http://127.0.0.1:8123/ping"]
      interval: 5s
      timeout: 5s
      retries: 5
      start_period: 60s

  stream:
    <<: *gpusleuth
    command: [stream]
    restart: unless-stopped
    ports:
      - 127.0.0.1:9401:9401
    depends_on:
      kafka: {condition: service_healthy}
      clickhouse: {condition: service_healthy}
    environment:
      <<: *connections
      GPUSLEUTH_STREAM__LISTEN: 0.0.0.0:9401
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9401/readyz')"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 60s

  act:
    <<: *gpusleuth
    command: [act]
    restart: unless-stopped
    ports:
      - 127.0.0.1:9402:9402
    depends_on:
      stream: {condition: service_healthy}  # it creates the audit table
    env_file:
      - {path: act.env, required: false}  # the receivers' secrets
    environment:
      <<: *connections
      GPUSLEUTH_CONFIG: /etc/gpusleuth/act.yaml
      GPUSLEUTH_ACT__LISTEN: 0.0.0.0:9402
    volumes:
      - ./deploy/compose/act.yaml:/etc/gpusleuth/act.yaml:ro
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9402/readyz')"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 60s

  demo:
    <<: *gpusleuth
    profiles: [demo]
    depends_on:
      stream: {condition: service_healthy}
    entrypoint: [sh, -ec, 'for incident in /incidents/*/; do gpusleuth replay "$$incident"; done']
    environment:
      GPUSLEUTH_CLUSTER: ${GPUSLEUTH_CLUSTER:-default}
      GPUSLEUTH_KAFKA__BROKERS: kafka:19092
    volumes:
      - ./gpusleuth/demo/incidents:/incidents:ro

  grafana:
    image: grafana/grafana:13.2.4
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    depends_on:
      stream: {condition: service_healthy}  # it creates the database
    environment:
      CLICKHOUSE_READER_PASSWORD: ${CLICKHOUSE_READER_PASSWORD:?run make .env}
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make .env}
      GF_PLUGINS_PREINSTALL_SYNC: grafana-clickhouse-datasource@4.23.2
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - grafana:/var/lib/grafana
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 120s

volumes:
  kafka:
  clickhouse:
  grafana:
