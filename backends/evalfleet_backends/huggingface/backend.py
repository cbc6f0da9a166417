"""Runs a Hugging Face model in the worker's process, grouping pending requests into batches."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode, summarize_exception
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.huggingface import weights
from evalfleet_backends.huggingface.params import validate_local_params
from evalfleet_backends.likelihood import get_context_and_continuation, remove_generation_params
from evalfleet_backends.protocols import (
    Backend,
    BackendKind,
    BackendResult,
    BindingContext,
    Capabilities,
)
from evalfleet_schemas.messages import list_texts
from evalfleet_schemas.requests import ModelBinding, Request, Response, Target
lazy from evalfleet_backends.huggingface.encoders import BertScorer, Embedder, SpanExtractor
lazy from evalfleet_backends.huggingface.generation import TextGenerator
lazy from evalfleet_backends.huggingface.likelihood import LikelihoodScorer

MAX_BATCH_REQUESTS = 16
MAX_BATCH_CHARACTERS = 12_000
MAX_SHARED_PREFIX_BATCH_CHARACTERS = 64_000  # for prompts that share most of their text
MAX_BATCH_CONTEXTS = 8  # of `likelihood` requests, whose engine bounds its own memory
_MIN_PREFIX_REUSE_CHARACTERS = 300

_executor = ThreadPoolExecutor(1, "local-model")  # one for all models: each uses every core


class InferenceEngine(Protocol):
    """It may have `reuses_prefix`: true if it processes a batch's shared prefix only once."""

    def run_batch(
        self, binding: ModelBinding, requests: Sequence[Request]
    ) -> list[Response | BackendError]: ...


class _PendingRequest(NamedTuple):
    binding: ModelBinding
    request: Request
    text: str
    future: asyncio.Future[Response | BackendError]


class HuggingFaceBackend(Backend):
    # Several batches' worth, so that similar requests are pending at the same time.
    capabilities = Capabilities(local_concurrency=8 * MAX_BATCH_REQUESTS)

    def __init__(self) -> None:
        self._engines: dict[object, InferenceEngine | BackendError] = {}
        self._pending: list[_PendingRequest] = []
        self._batch_task: asyncio.Task[None] | None = None

    async def send_request(self, binding: ModelBinding, request: Request) -> BackendResult:
        text = "".join(list_texts(request.messages))
        pending = _PendingRequest(binding, request, text, asyncio.Future())
        self._pending.append(pending)
        if not self._batch_task or self._batch_task.done():
            self._batch_task = asyncio.create_task(self._process_pending_requests())
        outcome = await pending.future
        if isinstance(outcome, BackendError):
            raise outcome
        return BackendResult(outcome)

    async def close(self) -> None:
        if self._batch_task:
            self._batch_task.cancel()

    async def _process_pending_requests(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._pending = [pending for pending in self._pending if not pending.future.done()]
            if not self._pending:
                return
            binding = self._pending[0].binding
            engine = await loop.run_in_executor(_executor, self._get_engine, binding)
            if binding.kind == "likelihood":
                batch = self._select_requests_by_context()
            else:
                batch = self._select_similar_requests(getattr(engine, "reuses_prefix", False))
            batch_futures = {pending.future for pending in batch}
            self._pending = [p for p in self._pending if p.future not in batch_futures]
            outcomes = await loop.run_in_executor(
                _executor, _run_batch_isolating_errors, engine, batch
            )
            for pending, outcome in zip(batch, outcomes, strict=True):
                if not pending.future.done():
                    pending.future.set_result(outcome)

    def _select_requests_by_context(self) -> list[_PendingRequest]:
        """Return all requests that continue one of the oldest contexts."""
        requests_by_context: dict[str, list[_PendingRequest]] = {}
        for pending in self._pending:
            if pending.binding.id == self._pending[0].binding.id:
                context, _ = get_context_and_continuation(pending.request.messages)
                requests_by_context.setdefault(context, []).append(pending)
        return list(chain.from_iterable(islice(requests_by_context.values(), MAX_BATCH_CONTEXTS)))

    def _select_similar_requests(self, reuses_prefix: bool) -> list[_PendingRequest]:
        """Return the oldest request with others of similar length, preferring a shared prefix."""
        oldest = self._pending[0]
        length = len(oldest.text)
        max_length_difference = 60 + length / 4
        candidates = [
            pending
            for pending in self._pending
            if pending.binding.id == oldest.binding.id
            and abs(len(pending.text) - length) <= max_length_difference
        ]
        max_characters = MAX_BATCH_CHARACTERS
        prefix = oldest.text[: length // 2]
        same_prefix = [pending for pending in candidates if pending.text.startswith(prefix)]
        if reuses_prefix and len(same_prefix) > 1 and length > _MIN_PREFIX_REUSE_CHARACTERS:
            candidates = same_prefix
            max_characters = MAX_SHARED_PREFIX_BATCH_CHARACTERS
        batch_size = max(1, min(MAX_BATCH_REQUESTS, max_characters // (length + 1)))
        return candidates[:batch_size]

    def _get_engine(self, binding: ModelBinding) -> InferenceEngine | BackendError:
        """Return the engine for `binding`, or the error from loading it. Both are cached."""
        key = binding.kind, binding.params.get("dtype"), binding.params.get("layer")
        if key not in self._engines:
            try:
                engine_classes: dict[str, Any] = {
                    "chat": TextGenerator,
                    "likelihood": LikelihoodScorer,
                    "embed": Embedder,
                    "extract": SpanExtractor,
                    "bertscore": BertScorer,
                }
                self._engines[key] = engine_classes[binding.kind](binding)
            except Exception as error:  # transformers raises errors of every type
                self._engines[key] = BackendError(
                    ErrorAction.STOP, ErrorCode.MODEL_LOAD_FAILED, summarize_exception(error)
                )
        return self._engines[key]


class HuggingFaceBackendKind(BackendKind):
    def resolve_target(
        self, provider_name: str, model: str, settings: ProviderSettings, directory: Path
    ) -> Target:
        model, revision = weights.resolve_revision(model, directory)
        return Target(
            provider=provider_name, endpoint=provider_name, model=model, revision=revision
        )

    def complete_binding(self, binding: ModelBinding, context: BindingContext) -> ModelBinding:
        if binding.kind == "likelihood":
            params = remove_generation_params(binding.params)
            binding = ModelBinding.model_validate(dict(binding) | {"params": params})
        validate_local_params(binding.kind, binding.params)
        return binding

    def validate_target(self, target: Target, settings: ProviderSettings) -> None:
        weights.validate_local_target(target)

    def create_backend(self, target: Target, settings: ProviderSettings) -> HuggingFaceBackend:
        return HuggingFaceBackend()

    def get_capabilities(self, target: Target) -> Capabilities:
        return HuggingFaceBackend.capabilities


def _run_batch_isolating_errors(
    engine: InferenceEngine | BackendError, batch: list[_PendingRequest]
) -> list[Response | BackendError]:
    """Run `batch`. If it raises, run its requests singly, so that only the faulty ones fail."""
    if isinstance(engine, BackendError):
        return [engine] * len(batch)
    try:
        return engine.run_batch(batch[0].binding, [pending.request for pending in batch])
    except Exception as error:
        if len(batch) > 1:
            return [_run_batch_isolating_errors(engine, [pending])[0] for pending in batch]
        detail = summarize_exception(error)
        return [BackendError(ErrorAction.FAIL, ErrorCode.REQUEST_REJECTED, detail)]
