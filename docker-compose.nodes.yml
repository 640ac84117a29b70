# Lets other machines' shippers in: port 9094, with TLS and a password, and only to write telemetry.
# See "Real nodes" in docs/deployment.md.
services:
  kafka:
    ports:
      - ${NODES_ADDRESS:?set it to the IP address that the nodes reach}:9094:9094
    environment:
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://127.0.0.1:9093,NODES://:9094
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092,NODES://${NODES_ADDRESS}:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT,NODES:SASL_SSL
      KAFKA_LISTENER_NAME_NODES_SSL_KEYSTORE_TYPE: PEM
      KAFKA_LISTENER_NAME_NODES_SSL_KEYSTORE_LOCATION: /etc/kafka/nodes/broker.pem
      KAFKA_LISTENER_NAME_NODES_SASL_ENABLED_MECHANISMS: PLAIN
      KAFKA_LISTENER_NAME_NODES_PLAIN_SASL_JAAS_CONFIG: >-
        org.apache.kafka.common.security.plain.PlainLoginModule required
        user_ship="${KAFKA_SHIP_PASSWORD:?run make .env}";
      KAFKA_AUTHORIZER_CLASS_NAME: org.apache.kafka.metadata.authorizer.StandardAuthorizer
      # Whoever comes through the listeners that stay on this machine.
      KAFKA_SUPER_USERS: User:ANONYMOUS
    volumes:
      - type: bind
        source: ./.tls/broker.pem
        target: /etc/kafka/nodes/broker.pem
        read_only: true
        bind: {create_host_path: false}

  acls:
    image: apache/kafka:4.1.1
    depends_on:
      kafka: {condition: service_healthy}
    entrypoint: [/opt/kafka/bin/kafka-acls.sh, --bootstrap-server, "kafka:19092"]
    command: >-
      --add --allow-principal User:ship --operation Write
      --topic gpusleuth.telemetry --topic gpusleuth.schemas

  stream:
    depends_on:
      acls: {condition: service_completed_successfully}
