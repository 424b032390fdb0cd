# Kafka, Triton on an NVIDIA GPU, and the worker. docs/local.md has the commands.
name: inferstream

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,COMPOSE://:9093,CONTROLLER://127.0.0.1:9094
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,COMPOSE://kafka:9093
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,COMPOSE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: COMPOSE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9094
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_MESSAGE_MAX_BYTES: 67108864 # Kafka's own 1 MiB is less than a phone's photograph
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:9093"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  triton:
    image: nvcr.io/nvidia/tritonserver:${NVIDIA_RELEASE:-26.09}-py3
    restart: unless-stopped
    command:
      - tritonserver
      - --model-repository=/models
      - --model-control-mode=explicit
      - --load-model=*
      # One broken model must not take the others down.
      - --exit-on-error=false
      - --strict-readiness=false
      - --allow-client-shm=true
      - --http-address=127.0.0.1 # only the health check uses HTTP
      - --metrics-address=0.0.0.0 # it would follow the HTTP address, which cannot be published
    ports: ["127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
    volumes: ["./deploy/models:/models:ro", "shared-memory:/dev/shm"]
    deploy: &gpu
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
    stop_grace_period: 40s
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/v2/health/ready"]
      interval: 10s
      timeout: 5s
      start_period: 10m

  worker:
    build: { context: ., target: worker }
    restart: unless-stopped
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      INFERSTREAM_KAFKA__BOOTSTRAP_SERVERS: kafka:9093
      INFERSTREAM_TRITON__URL: triton:8001
    ports: ["127.0.0.1:6066:6066"]
    volumes:
      - ./deploy:/etc/inferstream:ro
      - shared-memory:/dev/shm
    depends_on:
      kafka: { condition: service_healthy }
      triton: { condition: service_healthy }
    stop_grace_period: 40s # longer than `limits.drain`

  # docker compose run --rm builder MODEL.onnx --max-batch 32
  builder:
    profiles: [build]
    build:
      context: .
      target: builder
      args: { NVIDIA_RELEASE: "${NVIDIA_RELEASE:-26.09}" }
    # NVIDIA's own entrypoint lets the image's CUDA run on an older driver.
    entrypoint: [/opt/nvidia/nvidia_entrypoint.sh, inferstream, engine, build, --repository, /models]
    working_dir: /work
    volumes: [".:/work", "./deploy/models:/models"]
    deploy: *gpu

volumes:
  kafka:
  # A volume, because a shared IPC namespace would part the two containers whenever Triton restarts.
  shared-memory:
    driver_opts: { type: tmpfs, device: tmpfs, o: "size=2g,mode=1777" }
