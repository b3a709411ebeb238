# The whole system on one machine, reachable from that machine only. See docs/deploy.md.
#   docker compose -f deploy/compose.yaml --profile demo up --build
name: bandit

x-bandit: &bandit
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  worker:
    <<: *bandit
    command: [serve]
    environment:
      BANDIT_KAFKA: kafka:19092
      BANDIT_REDIS: redis://redis:6379
      BANDIT_EXPERIMENTS: /etc/bandit/experiments.toml
      BANDIT_NO_AUTH: "true" # anyone who reaches the port may select and read
      BANDIT_ADMIN_TOKEN: ${BANDIT_ADMIN_TOKEN:-} # without it, nothing can be changed over HTTP
    volumes: ["./experiments.toml:/etc/bandit/experiments.toml:ro"]
    ports: ["127.0.0.1:8080:8080"]
    stop_grace_period: 25s
    depends_on:
      kafka: {condition: service_healthy}
      redis: {condition: service_healthy}

  traffic:
    <<: *bandit
    profiles: [demo]
    command: [demo, --worker, "http://worker:8080"]
    environment:
      BANDIT_KAFKA: kafka:19092
    healthcheck: {disable: true}
    depends_on:
      worker: {condition: service_healthy}

  kafka:
    image: apache/kafka:4.3.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # The demo writes without end; this keeps each partition under about 1 GB.
      KAFKA_LOG_RETENTION_BYTES: 1000000000
      KAFKA_LOG_SEGMENT_BYTES: 100000000
    volumes: ["kafka:/var/lib/kafka/data"]
    ports: ["127.0.0.1:9092:9092"]
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/19092"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # No account exists, so there is no password: everyone is a viewer.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/bandit/dashboards/experiment.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/bandit.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/bandit.yml:ro
      - ./grafana/dashboards:/etc/bandit/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  kafka:
  redis:
  prometheus:
