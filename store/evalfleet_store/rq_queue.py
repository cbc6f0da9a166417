"""`RqQueue`, the `ChunkQueue` in RQ. Each chunk is one job, and a process leases many at once."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import rq
import structlog
from redis import ResponseError
from rq import worker_registration
from rq.exceptions import DeserializationError, NoSuchJobError
from rq.executions import Execution
from rq.job import Job
from rq.serializers import JSONSerializer

from evalfleet_schemas.errors import StoreUnavailableError
from evalfleet_schemas.heartbeat import LEASE_SECONDS
from evalfleet_schemas.requests import Chunk
from evalfleet_store.protocols import ChunkStates
from evalfleet_store.redis_connection import RedisConnection

log = structlog.get_logger()

_JOB_TYPE = "evalfleet.chunk"  # a label: nothing in a job is ever imported or called
_JOB_TTL_SECONDS = 3600
_FAILED_JOB_TTL_SECONDS = 60
_DEQUEUE_TIMEOUT_SECONDS = 0.5
_RENEWAL_INTERVAL_SECONDS = LEASE_SECONDS / 4
_MAX_THREADS = 256
_INVALID_JOB_ERRORS = (
    NoSuchJobError,
    DeserializationError,
    ResponseError,
    ValueError,
    TypeError,
    LookupError,
)


class ChunkJob(Job):
    """A job read without its callbacks, webhooks, dependencies, meta or result."""

    def restore(self, raw_data: dict[bytes, bytes]) -> Any:
        return super().restore({k: v for k, v in raw_data.items() if k in (b"data", b"origin")})

    def parse_chunk(self) -> Chunk:
        if self.func_name != _JOB_TYPE or self.instance is not None:
            raise ValueError("not a chunk")
        chunk = Chunk.model_validate_json(self.args[0])
        if (chunk.id, chunk.binding.target.queue_name) != (self.id, self.origin):
            raise ValueError("the chunk's id or queue differs from the job's")
        return chunk


class _RqWorker(rq.SimpleWorker):
    """A worker's registration in RQ, for leases and `rq info`. It never executes a job."""

    def get_heartbeat_ttl(self, job: Job, working_time: float = 0.0) -> int:
        return int(LEASE_SECONDS)


class _LeasedJob(NamedTuple):
    rq_worker: _RqWorker
    job: Job
    execution: Execution


class RqQueue:
    """A `ChunkQueue` in Redis. RQ's functions block, so they run in threads."""

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._redis = connection.sync_client
        self._thread_pool = ThreadPoolExecutor(_MAX_THREADS, "rq")
        self._queues: dict[str, rq.Queue] = {}
        self._rq_workers: dict[str, _RqWorker] = {}
        self._leased_jobs: dict[str, _LeasedJob] = {}  # by chunk id
        self._renewal_times: dict[str, float] = {}  # by worker id

    async def _run_in_thread[T](self, function: Callable[..., T], *args: object) -> T:
        with self._connection.translate_errors():
            return await asyncio.get_running_loop().run_in_executor(
                self._thread_pool, function, *args
            )

    def _get_queue(self, name: str) -> rq.Queue:
        if name not in self._queues:
            self._queues[name] = rq.Queue(
                name, self._redis, job_class=ChunkJob, serializer=JSONSerializer
            )
        return self._queues[name]

    def _get_rq_worker(self, worker_id: str) -> _RqWorker:
        if worker_id not in self._rq_workers:
            rq_worker = _RqWorker(
                [],
                worker_id,
                connection=self._redis,
                worker_ttl=1,
                prepare_for_work=False,
                job_class=ChunkJob,
                serializer=JSONSerializer,
            )
            rq_worker.hostname, rq_worker.pid = socket.gethostname(), os.getpid()
            rq_worker.birth_date = rq_worker.last_heartbeat = rq.utils.now()
            self._rq_workers.setdefault(worker_id, rq_worker)
        return self._rq_workers[worker_id]

    async def enqueue_chunks(self, chunks: Sequence[Chunk]) -> None:
        await self._run_in_thread(self._enqueue_blocking, chunks)

    def _enqueue_blocking(self, chunks: Sequence[Chunk]) -> None:
        with self._redis.pipeline() as pipeline:
            for chunk in chunks:
                job = rq.Queue.prepare_data(
                    _JOB_TYPE,
                    [chunk.model_dump_json()],
                    job_id=chunk.id,
                    description=f"{len(chunk.requests)} calls to {chunk.binding.target.id}",
                    ttl=_JOB_TTL_SECONDS,
                    failure_ttl=_FAILED_JOB_TTL_SECONDS,
                )
                self._get_queue(chunk.binding.target.queue_name).enqueue_many([job], pipeline)
            pipeline.execute()

    async def dequeue_chunk(self, queue_name: str, worker_id: str) -> Chunk | None:
        return await self._run_in_thread(
            self._dequeue_blocking, self._get_queue(queue_name), self._get_rq_worker(worker_id)
        )

    def _dequeue_blocking(self, queue: rq.Queue, rq_worker: _RqWorker) -> Chunk | None:
        job_id = self._redis.blmove(
            queue.key,
            queue.intermediate_queue_key,
            _DEQUEUE_TIMEOUT_SECONDS,  # type: ignore[arg-type]
        )
        if not isinstance(job_id, bytes):
            return None
        try:
            job = ChunkJob.fetch(job_id.decode(), self._redis, JSONSerializer)
            assert isinstance(job, ChunkJob)
            chunk = job.parse_chunk()
        except _INVALID_JOB_ERRORS as error:
            if not isinstance(error, NoSuchJobError):
                log.warning("dropped a job that is not an evalfleet chunk", queue=queue.name)
            self._redis.lrem(queue.intermediate_queue_key, 0, job_id)  # type: ignore[arg-type]
            return None
        execution = rq_worker.prepare_execution(job)
        rq_worker.prepare_job_execution(job, remove_from_intermediate_queue=True)
        self._leased_jobs[chunk.id] = _LeasedJob(rq_worker, job, execution)
        return chunk

    async def renew_leases(self, worker_id: str, queue_names: Sequence[str]) -> None:
        if (
            time.monotonic() - self._renewal_times.get(worker_id, -LEASE_SECONDS)
            > _RENEWAL_INTERVAL_SECONDS
        ):
            await self._run_in_thread(
                self._renew_blocking, self._get_rq_worker(worker_id), queue_names
            )
            self._renewal_times[worker_id] = time.monotonic()

    def _renew_blocking(self, rq_worker: _RqWorker, queue_names: Sequence[str]) -> None:
        leased_jobs = [
            leased_job
            for leased_job in list(self._leased_jobs.values())
            if leased_job.rq_worker is rq_worker
        ]
        with self._redis.pipeline() as pipeline:
            # Registering again each time restores the registration after Redis is flushed.
            worker_registration.unregister(rq_worker, pipeline)
            rq_worker.queues = [self._get_queue(name) for name in queue_names]
            pipeline.hset(rq_worker.key, mapping=rq_worker.serialize())
            worker_registration.register(rq_worker, pipeline)
            rq_worker.set_state("busy" if leased_jobs else "idle", pipeline)
            rq_worker.heartbeat(int(LEASE_SECONDS), pipeline)
            for _, job, execution in leased_jobs:
                execution.heartbeat(job.started_job_registry, int(LEASE_SECONDS), pipeline)
                pipeline.expire(job.key, _JOB_TTL_SECONDS)
            pipeline.execute()

    async def remove_chunks(self, queue_name: str, chunk_ids: Sequence[str]) -> None:
        if chunk_ids:
            await self._run_in_thread(self._remove_blocking, self._get_queue(queue_name), chunk_ids)

    def _remove_blocking(self, queue: rq.Queue, chunk_ids: Sequence[str]) -> None:
        with self._redis.pipeline() as pipeline:
            for chunk_id in chunk_ids:
                if chunk_id in self._leased_jobs:
                    rq_worker, job, execution = self._leased_jobs.pop(chunk_id)
                    rq_worker.cleanup_execution(job, pipeline, execution)
                else:
                    job = ChunkJob(chunk_id, self._redis)
                    queue.started_job_registry.remove_executions(job, pipeline)
                    queue.remove(chunk_id, pipeline)
                    pipeline.lrem(queue.intermediate_queue_key, 0, chunk_id)
                pipeline.delete(job.key)
            pipeline.execute()

    async def get_chunk_states(
        self, queue_name: str, chunk_ids: Sequence[str], worker_ids: set[str]
    ) -> ChunkStates:
        # RQ times its leases by each worker's own clock, so a job counts as leased while its worker
        # is in `worker_ids` instead.
        with self._connection.translate_errors():
            pipeline = self._connection.async_client.pipeline(transaction=False)
            pipeline.lrange(self._get_queue(queue_name).key, 0, -1)
            for chunk_id in chunk_ids:
                pipeline.hget(Job.key_for(chunk_id), "worker_name")
            job_ids, *owners = await pipeline.execute()
        queued_ids = {job_id.decode(errors="replace") for job_id in job_ids}
        owner_by_id = dict(zip(chunk_ids, owners, strict=True))
        expired_ids = {chunk_id for chunk_id, owner in owner_by_id.items() if owner is None}
        live_owners = {worker_id.encode() for worker_id in worker_ids}
        leased_ids = {chunk_id for chunk_id, owner in owner_by_id.items() if owner in live_owners}
        return ChunkStates(queued_ids - expired_ids, leased_ids)

    async def get_queue_depth(self, queue_name: str) -> int | None:
        return await self._run_in_thread(len, self._get_queue(queue_name))

    async def close(self) -> None:
        for rq_worker in self._rq_workers.values():
            with suppress(StoreUnavailableError):
                await self._run_in_thread(rq_worker.register_death)
        self._thread_pool.shutdown(wait=False, cancel_futures=True)
