"""Detects that the model behind a name has changed between one run's responses."""

from collections.abc import Iterable, Mapping

from evalfleet_schemas.requests import ModelBinding, ModelIdentity, Response


class ModelIdentityTracker:
    def __init__(self, served_models: Mapping[str, str]) -> None:
        """`served_models` has the model that each self-hosted server has loaded, by queue name."""
        self.differences: dict[str, str] = {}  # descriptions, by queue name
        self._served_models = served_models
        self._identities: dict[str, ModelIdentity] = {}

    def get_expected_identity(self, binding: ModelBinding) -> ModelIdentity:
        return self._identities.get(binding.target.queue_name, ModelIdentity())

    def record_responses(self, binding: ModelBinding, responses: Iterable[Response]) -> None:
        """Record a difference if a response conflicts with earlier ones or with the server."""
        if binding.mixed_models or not binding.is_billed:
            return
        queue_name = binding.target.queue_name
        expected = self.get_expected_identity(binding)
        served_identity = ModelIdentity(served=self._served_models.get(queue_name, ""))
        for response in sorted(responses, key=lambda response: response.received_at):
            difference = expected.describe_difference(response.identity)
            difference = difference or response.identity.describe_difference(served_identity)
            if difference:
                self.differences.setdefault(queue_name, difference)
            expected = expected.merge(response.identity)
        self._identities[queue_name] = expected


def find_other_models(responses: Iterable[tuple[str, Response]]) -> dict[str, str]:
    """Return, by key, why each response is not from the same model as the oldest ones."""
    identities = sorted(
        (response.received_at, response.identity, key) for key, response in responses
    )
    expected = ModelIdentity()
    differences = {}
    for _, identity, key in identities:
        if difference := expected.describe_difference(identity):
            differences[key] = difference
        else:
            expected = expected.merge(identity)
    return differences
