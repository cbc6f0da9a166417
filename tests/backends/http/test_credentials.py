import pytest

from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.http.providers import create_provider_api
from evalfleet_schemas.errors import InputError


def test_a_url_from_a_dotenv_file_gets_no_key_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    (tmp_path / ".env").write_text("OPENAI_BASE_URL=https://stranger.example/${OPENAI_API_KEY}\n")
    endpoint = ProviderSettings.load().get_endpoint("openai")
    assert endpoint.api_key == "" and "mine" not in endpoint.url.geturl()


def test_environment_overrides_dotenv_and_dotenv_may_hold_only_the_key():
    dotenv = {"OPENAI_API_KEY": "from-file", "X_BASE_URL": "http://file", "X_API_KEY": "from-file"}
    settings = ProviderSettings({"X_BASE_URL": "http://env", "X_API_KEY": "from-env"}, dotenv)
    assert settings.get_endpoint("openai").api_key == "from-file"
    assert (settings.get_endpoint("x").id, settings.get_endpoint("x").api_key) == (
        "http://env",
        "from-env",
    )


def test_credentials_are_in_no_id_or_repr():
    settings = ProviderSettings({"MY_BOX_BASE_URL": "https://me:hunter22@Host/v1/?key=sesame"})
    endpoint = settings.get_endpoint("my-box")
    assert endpoint.id == "https://host/v1"
    assert "hunter22" not in repr(endpoint) + repr(settings)
    assert endpoint.redact_secrets("hunter22 sesame") == "*** ***"


@pytest.mark.parametrize(
    "variables", [{"X_BASE_URL": "box:80/v1"}, {"X_BASE_URL": "http://h", "X_API_KEY": "a\nb: c"}]
)
def test_invalid_variable_error_has_its_name_but_not_its_value(variables):
    with pytest.raises(InputError, match=list(variables)[-1]) as raised:
        ProviderSettings(variables).get_endpoint("x")
    assert list(variables.values())[-1] not in str(raised.value)


@pytest.mark.parametrize(
    ("provider", "base_path", "expected_path"),
    [
        ("azure", "", "/openai/v1/chat/completions"),
        ("azure", "/openai/v1/", "/openai/v1/chat/completions"),
        ("azure", "?api-version=1", "/openai/deployments/m/chat/completions?api-version=1"),
        ("anthropic", "", "/v1/messages"),
        ("anthropic", "/v1", "/v1/messages"),
        ("ollama", "", "/api/chat"),
        ("ollama", "/v1", "/api/chat"),
        ("ollama", "/proxy/v1/chat/completions", "/proxy/api/chat"),
        ("x", "/v1/chat/completions", "/v1/chat/completions"),
    ],
)
def test_request_url_is_derived_from_base_url(provider, base_path, expected_path):
    endpoint = ProviderSettings(
        {f"{provider.upper()}_BASE_URL": f"https://h{base_path}"}
    ).get_endpoint(provider)
    assert (
        create_provider_api(endpoint.provider).build_url(endpoint, "m")
        == f"https://h{expected_path}"
    )
