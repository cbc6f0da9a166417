"""A new backend or provider protocol needs only its own classes and a dict entry."""

import pytest
from aiohttp import web

from evalfleet_backends.errors import MissingApiKeyError
from evalfleet_backends.http.apis.base import ProviderApi
from evalfleet_backends.http.apis.responses import ParsedResponse
from evalfleet_backends.http.apis.usage import Usage
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.http.endpoint import Provider
from evalfleet_backends.http.providers import PROVIDER_APIS, PROVIDERS
from evalfleet_backends.protocols import Backend, BackendKind, BackendResult, Capabilities
from evalfleet_backends.registry import (
    BACKEND_KINDS,
    create_backend,
    get_capabilities,
    resolve_target,
)
from evalfleet_schemas.messages import list_texts
from evalfleet_schemas.requests import Response, Target
from tests.support.mock_api.server import NO, YES
from tests.support.project import PRICE


class PlainTextApi(ProviderApi):
    def build_path(self, endpoint, model):
        return f"{endpoint.url.path}/chat/completions"

    def build_auth_headers(self, endpoint):
        return {"x-plain-key": endpoint.api_key}

    def convert_params(self, params):
        return {"settings": params}

    def build_request(self, binding, shared_fields, messages, prefix_length):
        text = " ".join(list_texts(messages))
        return shared_fields | {"messages": [{"role": "user", "content": text}]}

    def parse_response(self, body):
        return ParsedResponse(body["output"], "stop", Usage(*body["tokens"]), tool_calls=[])


class ConstantBackend(Backend):
    capabilities = Capabilities(local_concurrency=2)

    async def send_request(self, binding, request):
        return BackendResult(Response(text=binding.params["reply"]))


class ConstantBackendKind(BackendKind):
    def resolve_target(self, provider_name, model, settings, directory):
        return Target(provider=provider_name, endpoint=provider_name, model=model, revision="1")

    def complete_binding(self, binding, context):
        return binding.model_copy(update={"params": {"reply": YES} | binding.params})

    def validate_target(self, target, settings):
        return None

    def create_backend(self, target, settings):
        return ConstantBackend()

    def get_capabilities(self, target):
        return ConstantBackend.capabilities


def test_registered_provider_api_serves_a_run(in_process_project, mock_api, monkeypatch):
    monkeypatch.setitem(PROVIDER_APIS, "plain", PlainTextApi)
    monkeypatch.setitem(PROVIDERS, "acme", Provider(mock_api.url, api_name="plain"))
    monkeypatch.setenv("ACME_API_KEY", "the-key")
    mock_api.fault_hook = lambda request: web.json_response({"output": NO, "tokens": [30, 2]})
    model = {"id": "acme/m", "params": {"top_p": 0.5}, "price": PRICE}
    in_process_project.write_experiment(model=model)

    result = in_process_project.run_in_process(limit=1)

    assert result.answers.select("reply", "input_tokens").rows() == [(NO, 30)]
    (request,) = mock_api.requests
    assert request.headers["x-plain-key"] == "the-key"
    assert request.body["settings"] == {"top_p": 0.5}


def test_registered_backend_kind_serves_a_run(in_process_project, monkeypatch):
    monkeypatch.setitem(BACKEND_KINDS, "constant", ConstantBackendKind())
    in_process_project.write_experiment(model={"id": "constant/m"})
    assert in_process_project.run_in_process(limit=2).answers["reply"].to_list() == [YES, YES]


def test_capabilities_need_no_api_key_but_a_backend_does(tmp_path):
    settings = ProviderSettings({})
    target = resolve_target("Anthropic/m", settings, tmp_path)
    assert get_capabilities(target).supports_batch_api
    with pytest.raises(MissingApiKeyError, match="ANTHROPIC_API_KEY"):
        create_backend(target, settings)
