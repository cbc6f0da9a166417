# Any Debian-like image with Python 3.15 or later and its venv module will do.
ARG BASE=python:3.15-slim
FROM ${BASE}

# Set it to empty to omit torch, which hosted models do not need.
ARG EXTRAS=local
ENV PATH=/opt/evalfleet/bin:$PATH \
    HOME=/home/evalfleet \
    PYTHONUNBUFFERED=1

COPY pyproject.toml requirements.lock README.md LICENSE /src/
COPY app /src/app
COPY backends /src/backends
COPY collector /src/collector
COPY scheduler /src/scheduler
COPY schemas /src/schemas
COPY store /src/store
COPY tasks /src/tasks
COPY worker /src/worker
COPY scripts/as-owner scripts/init-store /usr/local/bin/
RUN useradd --uid 10001 --create-home evalfleet \
    && install -d -o evalfleet /home/evalfleet/.cache \
    && python3 -m venv /opt/evalfleet \
    && pip install --no-cache-dir --constraint /src/requirements.lock "/src${EXTRAS:+[$EXTRAS]}"

USER 10001
WORKDIR /home/evalfleet
ENTRYPOINT ["evalfleet"]
CMD ["worker"]
