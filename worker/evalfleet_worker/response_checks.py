"""Checks on a run's responses that stop a model before more money is spent on it."""

from collections import Counter

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_schemas.requests import Chunk, ModelBinding, ModelIdentity, Response

MAX_EMPTY_RESPONSES = 16


class ResponseChecks:
    """The state of one queue's checks, by run."""

    def __init__(self) -> None:
        self._identities: dict[str, ModelIdentity] = {}
        self._empty_counts: Counter[tuple[str, str]] = Counter()  # by run id and binding id
        self._bindings_with_output: set[tuple[str, str]] = set()

    def check_identity(self, chunk: Chunk, identity: ModelIdentity) -> None:
        """Raise BackendError if `identity` differs from that of the run's earlier responses."""
        if chunk.binding.mixed_models or not chunk.binding.is_billed:
            return
        observed = self._identities.get(chunk.run_id, ModelIdentity())
        expected = chunk.expected_model.merge(observed)
        if difference := expected.describe_difference(identity):
            raise BackendError(ErrorAction.STOP, ErrorCode.MODEL_CHANGED, difference)
        self._identities[chunk.run_id] = observed.merge(identity)

    def check_output(self, chunk: Chunk, response: Response) -> None:
        """Raise BackendError if a binding's first responses all spent `max_tokens` on reasoning."""
        run_binding_ids = chunk.run_id, chunk.binding.id
        if run_binding_ids in self._bindings_with_output:
            return
        text = response.text.lstrip()
        is_reasoning = text.startswith("<think>") and not text.partition("</think>")[2].strip()
        if response.finish != "length" or (text and not is_reasoning):
            self._bindings_with_output.add(run_binding_ids)
            return
        self._empty_counts[run_binding_ids] += 1
        if self._empty_counts[run_binding_ids] == MAX_EMPTY_RESPONSES:
            raise _make_empty_output_error(chunk.binding)


def _make_empty_output_error(binding: ModelBinding) -> BackendError:
    limit = (
        f"max_tokens ({binding.max_output_tokens})"
        if binding.max_output_tokens
        else "the output limit"
    )
    detail = (
        f"the first {MAX_EMPTY_RESPONSES} replies reached {limit} without an answer, probably "
        "while reasoning; raise `max_tokens` in the model's params, or turn reasoning off"
    )
    return BackendError(ErrorAction.STOP, ErrorCode.NO_VISIBLE_OUTPUT, detail)
