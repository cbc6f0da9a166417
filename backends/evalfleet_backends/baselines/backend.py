"""Trains baselines in a subprocess, which does not block other requests and can be killed."""

import asyncio
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from pydantic_core import from_json, to_json

from evalfleet_backends.baselines import hyperparameters
from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.protocols import (
    Backend,
    BackendKind,
    BackendResult,
    BindingContext,
    Capabilities,
)
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import ModelBinding, Request, Response, Target

# A worker trains one baseline at a time, across all methods, since each uses every core.
_training_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


class BaselineBackendKind(BackendKind):
    def resolve_target(
        self, provider_name: str, model: str, settings: ProviderSettings, directory: Path
    ) -> Target:
        revision = hyperparameters.TRAINING_REVISION
        return Target(
            provider=provider_name, endpoint=provider_name, model=model, revision=revision
        )

    def complete_binding(self, binding: ModelBinding, context: BindingContext) -> ModelBinding:
        """Return a `fit` binding with all hyperparameters, and no limits, timeout or price."""
        params = hyperparameters.resolve_hyperparameters(
            binding.target.model,
            binding.params,
            context.sample_training_inputs(),
            context.directory,
        )
        return ModelBinding(kind="fit", target=binding.target, params=params)

    def validate_target(self, target: Target, settings: ProviderSettings) -> None:
        hyperparameters.validate_baseline_method(target.model)
        if target.revision != hyperparameters.TRAINING_REVISION:
            raise InputError("its baseline training code is from another version of evalfleet")

    def create_backend(self, target: Target, settings: ProviderSettings) -> BaselineBackend:
        return BaselineBackend()

    def get_capabilities(self, target: Target) -> Capabilities:
        return BaselineBackend.capabilities


class BaselineBackend(Backend):
    capabilities = Capabilities(local_concurrency=1)

    def __init__(self) -> None:
        self._process: Process | None = None

    async def send_request(self, binding: ModelBinding, request: Request) -> BackendResult:
        job = [binding.target.model, binding.params, request.training_payload]
        async with _training_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            try:
                response_line = await self._call_subprocess(to_json(job) + b"\n")
            except asyncio.CancelledError:
                await self.close()
                raise
        if not response_line.endswith(b"\n"):
            await self.close()
            raise BackendError(
                ErrorAction.FAIL, ErrorCode.TRAINING_CRASHED, "possibly out of memory"
            )
        predictions, error_message = from_json(response_line)
        if error_message:
            raise BackendError(ErrorAction.FAIL, ErrorCode.TRAINING_FAILED, error_message)
        model = binding.params.get("checkpoint") or binding.target.id
        return BackendResult(Response(text=predictions, model=model))

    async def _call_subprocess(self, request_line: bytes) -> bytes:
        """Start the subprocess if necessary, write one line to it, and read one line back."""
        self._process = self._process or await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "evalfleet_backends.baselines.subprocess_main"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            limit=2**30,
            start_new_session=True,  # only the worker handles Ctrl-C
        )
        assert self._process.stdin and self._process.stdout
        with suppress(ConnectionError, RuntimeError):  # a crash shows as EOF on stdout
            self._process.stdin.write(request_line)
            await self._process.stdin.drain()
        return await self._process.stdout.readline()

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
