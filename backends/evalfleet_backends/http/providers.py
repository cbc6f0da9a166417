"""The provider protocols, and the built-in providers.

A new protocol is a ProviderApi subclass and an entry in PROVIDER_APIS. A new provider that uses an
existing protocol is one row of PROVIDERS.
"""

from evalfleet_backends.http.apis.anthropic_messages import AnthropicMessagesApi
from evalfleet_backends.http.apis.base import ProviderApi
from evalfleet_backends.http.apis.ollama_chat import OllamaChatApi
from evalfleet_backends.http.apis.openai_chat import OpenAIChatApi
from evalfleet_backends.http.apis.openai_variants import AzureChatApi, DeepSeekChatApi
from evalfleet_backends.http.endpoint import Provider

PROVIDER_APIS: dict[str, type[ProviderApi]] = {
    "openai": OpenAIChatApi,
    "azure": AzureChatApi,
    "deepseek": DeepSeekChatApi,
    "anthropic": AnthropicMessagesApi,
    "ollama": OllamaChatApi,
}

GENERIC_PROVIDER = Provider(is_hosted=False, supports_prompt_logprobs=True)
PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1",
        max_tokens_field="max_completion_tokens",
        token_count_rule="larger",
        supports_batch_api=True,
        supports_cache_breakpoints=True,
    ),
    "azure": Provider(
        api_name="azure", max_tokens_field="max_completion_tokens", supports_cache_breakpoints=True
    ),
    "anthropic": Provider(
        "https://api.anthropic.com",
        api_name="anthropic",
        max_tokens_field="max_tokens",
        token_count_rule="used",
        exempts_cached_tokens=True,
        supports_batch_api=True,
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        token_count_rule="input",
        price_list_id="google",
    ),
    "openrouter": Provider("https://openrouter.ai/api/v1", is_router=True),
    "deepseek": Provider(
        "https://api.deepseek.com",
        api_name="deepseek",
        max_tokens_field="max_tokens",
        supports_json_schema=False,
        max_queue_seconds=600,
    ),
    "groq": Provider(
        "https://api.groq.com/openai/v1", exempts_cached_tokens=True, has_daily_request_limit=True
    ),
    "together": Provider("https://api.together.xyz/v1", supports_prompt_logprobs=True),
    "vllm": Provider(
        "http://localhost:8000/v1",
        is_hosted=False,
        supports_prompt_logprobs=True,
        max_queue_seconds=300,
    ),
    "llamacpp": Provider(
        "http://localhost:8080/v1", is_hosted=False, ignores_model_name=True, max_queue_seconds=300
    ),
    "ollama": Provider(
        "http://localhost:11434/v1",
        is_hosted=False,
        api_name="ollama",
        max_tokens_field="max_tokens",
        max_queue_seconds=300,
    ),
}


def get_provider(provider_name: str) -> Provider:
    """Return a built-in provider, or a generic OpenAI-compatible one for any other name."""
    return PROVIDERS.get(provider_name, GENERIC_PROVIDER)


def create_provider_api(provider: Provider) -> ProviderApi:
    return PROVIDER_APIS[provider.api_name](provider)
