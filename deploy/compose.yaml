# One kvtier server and two vLLM replicas, on GPUs 0 and 1 and ports 8000 and 8001:
#   MODEL=Qwen/Qwen3-8B docker compose -f deploy/compose.yaml up
name: kvtier

x-replica: &replica
  image: kvtier
  pull_policy: never
  command:
    - ${MODEL:-Qwen/Qwen3-8B}
    - --kv-transfer-config
    - >-
      {"kv_connector": "KvtierConnector", "kv_role": "kv_both",
      "kv_connector_extra_config": {"server": "/run/kvtier/kvtier.sock"}}
  environment:
    - HF_TOKEN
  group_add: ["9400"] # may connect
  volumes:
    - socket:/run/kvtier:ro
    - models:/root/.cache/huggingface
  shm_size: 8g # for vLLM itself: kvtier's memory comes over the socket
  depends_on:
    server:
      condition: service_healthy
  restart: unless-stopped

services:
  server:
    image: kvtier
    pull_policy: never
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    entrypoint: [kvtier, serve]
    command:
      - --socket=/run/kvtier/kvtier.sock
      - --size=64GiB
      - --group=9400
      - --store=file:///var/cache/kvtier?size=512GiB
      - --metrics=0.0.0.0:9400
      - --stop-timeout=60s
    environment:
      NVIDIA_VISIBLE_DEVICES: void # The image asks for all GPUs, and the server uses none.
    user: "9400:9400"
    read_only: true
    cap_drop: [ALL]
    cap_add: [SYS_NICE] # or seccomp refuses to spread the memory over the NUMA nodes
    security_opt:
      - no-new-privileges:true
      # Allows io_uring, without which the disk store moves one page at a time:
      # - seccomp:unconfined
    volumes:
      - socket:/run/kvtier
      - store:/var/cache/kvtier
    ports: ["127.0.0.1:9400:9400"]
    mem_limit: 68g # --size and the index
    memswap_limit: 68g # no swap
    stop_grace_period: 90s # longer than --stop-timeout
    healthcheck:
      test: [CMD, kvtier, status, --socket=/run/kvtier/kvtier.sock]
      interval: 10s
      timeout: 10s
      start_period: 10m # It takes all its memory first.
    restart: unless-stopped

  replica-0:
    <<: *replica
    ports: ["127.0.0.1:8000:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

volumes:
  socket:
  store:
  models:
