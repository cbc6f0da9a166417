# `docker compose up` runs one experiment on a fleet. See .env.example for the settings.
x-evalfleet: &evalfleet
  build:
    context: .
    args:
      EXTRAS: ${EXTRAS-local}
  init: true
  env_file:
    - path: .env
      required: false
  depends_on:
    redis:
      condition: service_healthy
  stop_grace_period: 2m # requests in flight are billed, so wait for their responses

x-redis-url: &redis-url redis://:${REDIS_PASSWORD:-}@redis:6379

# Taken from the shell, or else from .env. Compose has no wildcard, so the variables of a provider
# with another name must be in .env, or be added here.
x-providers: &providers
  OPENAI_API_KEY: ${OPENAI_API_KEY:-}
  OPENAI_BASE_URL: ${OPENAI_BASE_URL:-}
  OPENAI_ENDPOINT_ID: ${OPENAI_ENDPOINT_ID:-}
  AZURE_API_KEY: ${AZURE_API_KEY:-}
  AZURE_BASE_URL: ${AZURE_BASE_URL:-}
  AZURE_ENDPOINT_ID: ${AZURE_ENDPOINT_ID:-}
  ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
  ANTHROPIC_BASE_URL: ${ANTHROPIC_BASE_URL:-}
  ANTHROPIC_ENDPOINT_ID: ${ANTHROPIC_ENDPOINT_ID:-}
  GEMINI_API_KEY: ${GEMINI_API_KEY:-}
  GEMINI_BASE_URL: ${GEMINI_BASE_URL:-}
  GEMINI_ENDPOINT_ID: ${GEMINI_ENDPOINT_ID:-}
  OPENROUTER_API_KEY: ${OPENROUTER_API_KEY:-}
  OPENROUTER_BASE_URL: ${OPENROUTER_BASE_URL:-}
  OPENROUTER_ENDPOINT_ID: ${OPENROUTER_ENDPOINT_ID:-}
  DEEPSEEK_API_KEY: ${DEEPSEEK_API_KEY:-}
  DEEPSEEK_BASE_URL: ${DEEPSEEK_BASE_URL:-}
  DEEPSEEK_ENDPOINT_ID: ${DEEPSEEK_ENDPOINT_ID:-}
  GROQ_API_KEY: ${GROQ_API_KEY:-}
  GROQ_BASE_URL: ${GROQ_BASE_URL:-}
  GROQ_ENDPOINT_ID: ${GROQ_ENDPOINT_ID:-}
  TOGETHER_API_KEY: ${TOGETHER_API_KEY:-}
  TOGETHER_BASE_URL: ${TOGETHER_BASE_URL:-}
  TOGETHER_ENDPOINT_ID: ${TOGETHER_ENDPOINT_ID:-}
  VLLM_API_KEY: ${VLLM_API_KEY:-}
  VLLM_BASE_URL: ${VLLM_BASE_URL:-}
  VLLM_ENDPOINT_ID: ${VLLM_ENDPOINT_ID:-}
  LLAMACPP_API_KEY: ${LLAMACPP_API_KEY:-}
  LLAMACPP_BASE_URL: ${LLAMACPP_BASE_URL:-}
  LLAMACPP_ENDPOINT_ID: ${LLAMACPP_ENDPOINT_ID:-}
  OLLAMA_API_KEY: ${OLLAMA_API_KEY:-}
  OLLAMA_BASE_URL: ${OLLAMA_BASE_URL:-}
  OLLAMA_ENDPOINT_ID: ${OLLAMA_ENDPOINT_ID:-}
  MYHOST_API_KEY: ${MYHOST_API_KEY:-}
  MYHOST_BASE_URL: ${MYHOST_BASE_URL:-}
  MYHOST_ENDPOINT_ID: ${MYHOST_ENDPOINT_ID:-}
  ANTHROPIC_WORKSPACE_ID: ${ANTHROPIC_WORKSPACE_ID:-}
  HF_TOKEN: ${HF_TOKEN:-}

services:
  redis:
    image: redis:8
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --protected-mode # no port is published; docker-compose.remote.yml requires a password
      - "no"
      - --requirepass
      - ${REDIS_PASSWORD:-}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-}
    volumes:
      - redis:/data
    healthcheck:
      test: redis-cli ping 2>&1 | grep -q PONG
      interval: 2s
      retries: 60
    restart: on-failure

  worker:
    <<: *evalfleet
    command: worker
    environment:
      <<: *providers
      EVALFLEET_REDIS_URL: *redis-url
      OMP_WAIT_POLICY: passive # workers that share cores must not busy-wait
    volumes:
      - models:/home/evalfleet/.cache
    deploy:
      replicas: 2
    healthcheck:
      test: evalfleet status --json | grep -q "\"id\":.\"$$(uname -n | tr -c 'A-Za-z0-9\n' - | cut -c1-30)"
      interval: 30s
      start_period: 30s
    restart: on-failure

  scheduler:
    <<: *evalfleet
    user: root # only until as-owner switches to this directory's owner
    entrypoint: [init-store, as-owner, evalfleet]
    command: run "${EXPERIMENT:-examples/headlines/experiment.yaml}" ${MODEL:+--model $MODEL} ${OPTIONS:-}
    working_dir: /work
    environment:
      <<: *providers
      EVALFLEET_REDIS_URL: *redis-url
      EVALFLEET_PATIENCE: ${EVALFLEET_PATIENCE:-2d}
      EVALFLEET_HOME: /var/lib/evalfleet
      HF_HOME: .evalfleet/huggingface
    volumes:
      - .:/work
      - store:/var/lib/evalfleet # SQLite in WAL mode is not safe on a bind mount

volumes:
  redis:
  models:
  store:
