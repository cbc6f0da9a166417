# Lets workers on other machines reach Redis:
#   docker compose -f docker-compose.yml -f docker-compose.remote.yml up
services:
  redis:
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD in .env before opening Redis to others}
    ports:
      - ${REDIS_BIND:-0.0.0.0}:6379:6379
