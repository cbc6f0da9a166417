"""Tests of the mock API's billing, prompt cache and batches, through the providers' SDKs."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletion

from tests.support.mock_api.rate_limit import MockRateLimit
from tests.support.mock_api.server import count_tokens, make_error_response
from tests.support.redis_server import wait_until

SDK_OPTIONS = {"api_key": "k", "max_retries": 0, "_strict_response_validation": True}
STATUS_ERRORS = (openai.APIStatusError, anthropic.APIStatusError)
CHAT_PATH = "/v1/chat/completions"
LONG_PREFIX = "h" * 8799  # 2,000 tokens


def get_error_status(sdk_function, *arguments, **options):
    """Assert that the SDK function raises a status error, and return the status code."""
    with pytest.raises(STATUS_ERRORS) as raised:
        sdk_function(*arguments, **options)
    return raised.value.status_code


def make_request_body(content, **extra_fields):
    return {
        "model": "m",
        "max_tokens": 9,
        "messages": [{"role": "user", "content": content}],
    } | extra_fields


class SdkClient:
    """A common interface to both providers' SDKs."""

    def make_blocks(self, *texts):
        """Return text blocks, with a cache breakpoint on all but the last."""
        cached_blocks = [
            {"type": "text", "text": text} | self.cache_breakpoint for text in texts[:-1]
        ]
        return [*cached_blocks, {"type": "text", "text": texts[-1]}]

    def send_request(self, *texts, **extra_fields):
        """Send the texts as blocks, and return the cache's (read, written) token counts."""
        return self.get_cache_usage(
            self.create_completion(
                **make_request_body(
                    self.make_blocks(*texts), **self.explicit_cache_options | extra_fields
                )
            ).usage
        )

    def submit_batch(self, *contents, ids=None):
        ids_and_bodies = zip(ids or [f"r{n}" for n in range(len(contents))], contents, strict=True)
        return self.create_batch(
            [(id, make_request_body(content)) for id, content in ids_and_bodies]
        )


class OpenAIClient(SdkClient):
    cache_breakpoint = {"prompt_cache_breakpoint": {"mode": "explicit"}}
    explicit_cache_options = {"prompt_cache_options": {"mode": "explicit"}}

    def __init__(self, mock_api):
        self.sdk = openai.OpenAI(base_url=mock_api.url, **SDK_OPTIONS)
        self.create_completion = self.sdk.chat.completions.create
        self.batches = self.sdk.batches

    def get_cache_usage(self, usage):
        details = usage.prompt_tokens_details
        return details.cached_tokens, details.cache_write_tokens

    def create_batch(self, ids_and_bodies, **extra_fields):
        lines = [
            {"custom_id": id, "method": "POST", "url": CHAT_PATH, "body": body}
            for id, body in ids_and_bodies
        ]
        return self.create_batch_from_content(
            "\n".join(map(json.dumps, lines)).encode(), **extra_fields
        )

    def create_batch_from_content(self, content, **extra_fields):
        file = self.sdk.files.create(file=("calls.jsonl", content), purpose="batch")
        return self.batches.create(
            input_file_id=file.id, endpoint=CHAT_PATH, completion_window="24h", **extra_fields
        )

    def get_status(self, batch):
        return self.batches.retrieve(batch.id).status

    def read_file_lines(self, file_id):
        text = self.sdk.files.content(file_id).text if file_id else ""
        return [json.loads(line) for line in text.splitlines()]

    def get_results(self, batch):
        batch = self.batches.retrieve(batch.id)
        results = {}
        for line in self.read_file_lines(batch.output_file_id):
            reply = ChatCompletion.model_validate(line["response"]["body"])
            results[line["custom_id"]] = reply.choices[0].message.content
        for line in self.read_file_lines(batch.error_file_id):
            results[line["custom_id"]] = (
                {"batch_expired": "expired", "batch_cancelled": "canceled"}[line["error"]["code"]]
                if line["error"]
                else line["response"]["body"]["error"]["type"]
            )
        return results


class AnthropicClient(SdkClient):
    cache_breakpoint = {"cache_control": {"type": "ephemeral"}}
    explicit_cache_options = {}

    def __init__(self, mock_api):
        self.sdk = anthropic.Anthropic(base_url=mock_api.url.removesuffix("/v1"), **SDK_OPTIONS)
        self.create_completion = self.sdk.messages.create
        self.batches = self.sdk.messages.batches

    def get_cache_usage(self, usage):
        return usage.cache_read_input_tokens, usage.cache_creation_input_tokens

    def create_batch(self, ids_and_bodies):
        return self.batches.create(
            requests=[{"custom_id": id, "params": body} for id, body in ids_and_bodies]
        )

    def get_status(self, batch):
        return self.batches.retrieve(batch.id).processing_status

    def get_results(self, batch):
        results = {}
        for line in self.batches.results(batch.id):
            results[line.custom_id] = line.result.type
            if line.result.type == "succeeded":
                results[line.custom_id] = line.result.message.content[-1].text
            elif line.result.type == "errored":
                results[line.custom_id] = line.result.error.error.type
        return results


@pytest.fixture(autouse=True)
def configure_mock_api(mock_api):
    mock_api.reply_hook = lambda request: request.prompt[-4:].upper()  # one token
    mock_api.batches.processing_seconds = 0


@pytest.fixture(params=[OpenAIClient, AnthropicClient])
def client(request, mock_api):
    return request.param(mock_api)


def test_bill_uses_configured_prices(mock_api, client):
    client.create_completion(**make_request_body("x" * 43))
    assert mock_api.tokens == {"input": 17, "output": 1}
    assert mock_api.dollars == pytest.approx(21e-6)
    mock_api.prices = {"input": 10, "output": 100}
    client.create_completion(**make_request_body("x" * 43))
    assert mock_api.dollars == pytest.approx(291e-6)


def test_throttled_request_is_not_billed(mock_api, client):
    mock_api.limits = {"requests": MockRateLimit(1)}
    assert get_error_status(client.create_completion, **make_request_body("x")) == 429
    assert (mock_api.dollars, mock_api.billed_count, mock_api.tokens) == (0, 0, {})


def test_request_identity_ignores_blocks_batching_and_key_order(mock_api, client):
    client.create_completion(**make_request_body("ab"))
    client.create_completion(
        **make_request_body(client.make_blocks("a", "b"), **client.explicit_cache_options)
    )
    client.get_results(client.submit_batch("ab", client.make_blocks("a", "b")))
    assert list(mock_api.billed_requests.values()) == [4]
    client.create_completion(**make_request_body("ab", max_tokens=10))
    client.create_completion(**make_request_body("ab", model="n"))
    client.create_completion(
        **make_request_body("ab", messages=[{"role": "assistant", "content": "ab"}])
    )
    for nested in ({"a": 1, "b": 2}, {"b": 2, "a": 1}):
        client.create_completion(**make_request_body("ab", extra_body={"nested": nested}))
    assert list(mock_api.billed_requests.values()) == [4, 1, 1, 1, 2]


def test_prompt_concatenates_content_blocks(mock_api):
    client = AnthropicClient(mock_api)
    client.create_completion(
        **make_request_body(client.make_blocks("c", "d"), system=client.make_blocks("a", "b"))
    )
    assert mock_api.requests[0].prompt == "ab\ncd"


def test_caching_is_disabled_by_default(mock_api, client):
    for _ in range(2):
        client.create_completion(**make_request_body(client.make_blocks(LONG_PREFIX, "a")))
    assert mock_api.tokens.keys() == {"input", "output"}


def test_prefix_with_breakpoint_is_written_then_read(mock_api, client):
    mock_api.is_caching_enabled = True
    assert client.send_request(LONG_PREFIX, "1" * 44) == (0, 2000)
    assert client.send_request(LONG_PREFIX, "2" * 44) == (2000, 0)
    assert mock_api.tokens == {"input": 34, "output": 2, "cached": 2000, "cache_write": 2000}
    assert mock_api.dollars == pytest.approx((34 + 8 + 200 + 2500) / 1e6)
    assert client.send_request(LONG_PREFIX, "more" * 110, "a") == (2000, 100)
    assert client.send_request(LONG_PREFIX, "more" * 110, "b") == (2100, 0)
    assert client.send_request(LONG_PREFIX + "a") == (0, 0)
    assert client.send_request(LONG_PREFIX, "a", model="n") == (0, 2000)
    assert client.send_request("H" + LONG_PREFIX[1:], "a") == (0, 2000)
    assert client.send_request(LONG_PREFIX[:4000], "a") == (0, 0)
    assert client.send_request(LONG_PREFIX[:4000], "b") == (0, 0)
    mock_api.cache_ttl = 0
    assert client.send_request(LONG_PREFIX, "a") == (0, 2000)


def test_prefix_is_not_cached_until_response_is_sent(mock_api, client):
    mock_api.is_caching_enabled = True
    mock_api.latency = partial(next, iter([60]), 0)  # only the first request is slow
    with ThreadPoolExecutor() as pool:
        first_request = pool.submit(client.send_request, LONG_PREFIX, "a")
        wait_until(lambda: mock_api.request_count and mock_api.dollars)
        try:
            assert client.send_request(LONG_PREFIX, "b") == (0, 2000)
        finally:
            mock_api._loop.call_soon_threadsafe(mock_api.requests[0].http_request.transport.close)
        assert first_request.exception()
    # The disconnected request is billed too.
    assert (mock_api.tokens["cache_write"], mock_api.billed_count) == (4000, 2)


def test_only_openai_counts_cache_reads_against_the_limit(mock_api, client):
    mock_api.is_caching_enabled = True
    client.send_request(LONG_PREFIX, "1" * 44)
    usage = client.create_completion(
        **make_request_body(
            client.make_blocks(LONG_PREFIX, "2" * 44), **client.explicit_cache_options
        )
    ).usage
    limited_token_counts = [costs["input-tokens"] for _, costs in mock_api.charges]
    if isinstance(client, OpenAIClient):
        assert (limited_token_counts, usage.prompt_tokens) == ([2017, 2017], 2017)
    else:
        assert (limited_token_counts, usage.input_tokens) == ([2017, 17], 17)


def test_openai_caches_entire_prompt_by_default(mock_api):
    mock_api.is_caching_enabled = True
    client = OpenAIClient(mock_api)
    send_with_default_options = partial(client.send_request, prompt_cache_options=openai.omit)
    assert [send_with_default_options(LONG_PREFIX + digit * 44) for digit in "121"] == [
        (0, 2010),
        (0, 2010),
        (2010, 0),
    ]
    assert [send_with_default_options(LONG_PREFIX, digit * 44) for digit in "34"] == [
        (0, 2010),
        (2000, 10),
    ]


@pytest.mark.parametrize("prefix", [LONG_PREFIX, "汉" * 1539], ids=["English", "Chinese"])
def test_legacy_openai_model_caches_automatically_and_rejects_breakpoints(mock_api, prefix):
    mock_api.is_caching_enabled = True
    client = OpenAIClient(mock_api)
    del mock_api.prices["cache_write"]
    prompts = prefix + "a", prefix + "b", prefix[: len(prefix) * 6 // 10] + "c" * 4000, "d" + prefix
    cache_reads = [
        client.get_cache_usage(client.create_completion(**make_request_body(prompt)).usage)[0]
        for prompt in prompts
    ]
    assert cache_reads == [0, 1920, 1152, 0]
    total_input_tokens = sum(count_tokens(prompt) + 7 for prompt in prompts)
    assert mock_api.tokens["input"] == total_input_tokens - sum(cache_reads)
    body_with_breakpoint = make_request_body(client.make_blocks(prefix, "a"))
    assert get_error_status(client.create_completion, **body_with_breakpoint) == 400
    body_with_options = make_request_body("a", **client.explicit_cache_options)
    assert get_error_status(client.create_completion, **body_with_options) == 400


def test_invalid_breakpoints_are_rejected(mock_api):
    openai_client = OpenAIClient(mock_api)
    anthropic_client = AnthropicClient(mock_api)
    assert get_error_status(anthropic_client.send_request, *"abcdef") == 400
    assert get_error_status(anthropic_client.send_request, "a", "") == 400
    openai_body = make_request_body(openai_client.make_blocks("a", "b"))
    assert get_error_status(anthropic_client.create_completion, **openai_body) == 400
    invalid_options = {"prompt_cache_options": {"mode": "off"}}
    assert get_error_status(openai_client.send_request, "a", **invalid_options) == 400
    openai_client.cache_breakpoint = {"prompt_cache_breakpoint": True}
    assert get_error_status(openai_client.send_request, "a", "b") == 400
    anthropic_client.cache_breakpoint = {"cache_control": {}}
    assert get_error_status(anthropic_client.send_request, "a", "b") == 400
    assert mock_api.billed_count == 0


def test_batch_is_shuffled_half_price_and_exempt_from_rate_limits(mock_api, client):
    mock_api.limits = {"requests": MockRateLimit(1)}
    mock_api.batches.processing_seconds = 1e9
    batch = client.submit_batch(*[f"q{n}" for n in range(10)])
    assert (client.get_status(batch), mock_api.dollars) == ("in_progress", 0)
    mock_api.batches.processing_seconds = 0
    # The batch completes without being polled.
    wait_until(lambda: mock_api.batches.created[0].has_ended and mock_api.billed_count == 10)
    results = client.get_results(batch)
    expected = {f"r{n}": f"Q{n}" for n in range(10)}
    assert results == expected and list(results) != list(expected)
    assert list(client.get_results(client.submit_batch(*"0123456789"))) == list(results)
    assert client.get_status(batch) in ("completed", "ended")
    assert mock_api.dollars == pytest.approx(20 * (8 + 4) / 2e6)
    assert (mock_api.request_count, mock_api.requests, mock_api.charges) == (0, [], [])
    stored_batch = mock_api.batches.created[0]
    assert (stored_batch.id, stored_batch.requests[3].prompt) == (batch.id, "q3")


def test_batch_uses_prompt_cache(mock_api, client):
    mock_api.is_caching_enabled = True
    bodies = [
        (
            id,
            make_request_body(client.make_blocks(LONG_PREFIX, id), **client.explicit_cache_options),
        )
        for id in "abc"
    ]
    client.get_results(client.create_batch(bodies))
    assert (mock_api.tokens["cache_write"], mock_api.tokens["cached"]) == (2000, 4000)


def test_failed_and_expired_requests_are_not_billed(mock_api, client):
    mock_api.batches.request_outcome_hook = lambda request: {"b": "expired", "c": (400, "no")}.get(
        request.prompt
    )
    batch = client.create_batch(
        [*((id, make_request_body(id)) for id in "abc"), ("d", {"model": "m"})]
    )
    error_type = "invalid_request_error"
    assert client.get_results(batch) == {"a": "A", "b": "expired", "c": error_type, "d": error_type}
    assert mock_api.billed_count == 1
    counts = client.batches.retrieve(batch.id).request_counts
    if isinstance(client, OpenAIClient):
        assert (client.get_status(batch), counts.completed, counts.failed) == ("expired", 1, 3)
    else:
        assert (counts.succeeded, counts.expired, counts.errored, counts.processing) == (1, 1, 2, 0)


def test_cancelled_batch_returns_completed_results(mock_api, client):
    mock_api.batches.processing_seconds = 1e9
    mock_api.batches.completed_before_cancel = 1
    batch = client.submit_batch("a", "b")
    assert {"cancelling", "canceling"} & {
        *map(str, client.batches.cancel(batch.id).to_dict().values())
    }
    assert client.get_status(batch) in ("cancelled", "ended")
    assert (client.get_results(batch), mock_api.billed_count) == ({"r0": "A", "r1": "canceled"}, 1)
    assert get_error_status(client.batches.cancel, batch.id) in (400, 409)


def test_batches_are_listed_newest_first(mock_api, client):
    assert client.batches.list().data == []
    ids = [client.submit_batch("a").id for _ in range(5)][::-1]
    page = client.batches.list(limit=2)
    assert ([batch.id for batch in page.data], page.has_more) == (ids[:2], True)
    assert [batch.id for batch in page] == ids
    assert not client.batches.list(limit=5).has_more
    assert get_error_status(client.batches.retrieve, "batch_0") == 404


def test_openai_stores_files_and_metadata(mock_api):
    client = OpenAIClient(mock_api)
    batch = client.create_batch([("a", make_request_body("a" * 2**21))], metadata={"run": "1"})
    assert (batch.status, client.batches.list().data[0].metadata) == ("validating", {"run": "1"})
    assert client.read_file_lines(batch.input_file_id)[0]["body"] == make_request_body("a" * 2**21)
    assert client.batches.retrieve(batch.id).error_file_id is None
    assert client.sdk.files.delete(batch.input_file_id).deleted
    assert get_error_status(client.sdk.files.content, batch.input_file_id) == 404
    entries = [("a", make_request_body("a"))]
    assert get_error_status(client.create_batch, entries, metadata={"run": 1}) == 400
    upload = ("a.jsonl", b"{}")
    assert get_error_status(client.sdk.files.create, file=upload, purpose="vision") == 400


def test_invalid_openai_batch_fails_after_creation(mock_api):
    client = OpenAIClient(mock_api)

    def get_error_code(batch):
        assert (batch.status, client.get_status(batch)) == ("validating", "failed")
        return client.batches.retrieve(batch.id).errors.data[0].code

    assert get_error_code(client.submit_batch("a", "b", ids="xx")) == "duplicate_custom_id"
    assert get_error_code(client.submit_batch("a", ids=[1])) == "invalid_custom_id"
    assert get_error_code(client.create_batch_from_content(b"{")) == "invalid_json_line"
    mixed_model_entries = [(id, make_request_body("a", model=id)) for id in "mn"]
    assert get_error_code(client.create_batch(mixed_model_entries)) == "mismatched_model"
    mock_api.batches.max_requests = 2
    mock_api.batches.max_bytes = 1000
    assert get_error_code(client.submit_batch(*"abc")) == "too_many_tasks"
    assert get_error_code(client.submit_batch("a" * 1000)) == "file_too_large"
    mock_api.batches.batch_failure_hook = lambda batch: (
        "token_limit_exceeded",
        f"{len(batch.requests)} queued",
    )
    assert get_error_code(client.submit_batch(*"ab")) == "token_limit_exceeded"
    assert mock_api.billed_count == 0


def test_invalid_anthropic_batch_is_rejected_on_creation(mock_api):
    client = AnthropicClient(mock_api)
    for ids in ("xx", ["x", "a b"], ["x", "a" * 65], ["x", ""]):
        assert get_error_status(client.submit_batch, "a", "b", ids=ids) == 400
    mock_api.batches.max_requests = 2
    mock_api.batches.max_bytes = 1000
    assert get_error_status(client.submit_batch, *"abc") == 400
    assert get_error_status(client.submit_batch, "a" * 1000) == 413
    assert mock_api.batches.created == []


def test_server_error_or_wrong_api_key_creates_no_batch(mock_api, client):
    mock_api.api_key = "another"
    assert get_error_status(client.submit_batch, "a") == 401
    assert get_error_status(client.batches.list) == 401
    mock_api.api_key = "k"
    mock_api.batches.fault_hook = lambda method, path: (
        make_error_response(503) if path.endswith("/batches") else None
    )
    assert get_error_status(client.submit_batch, "a") == 503
    assert mock_api.batches.created == []


def test_batch_runs_when_creation_response_is_lost(mock_api, client):
    async def close_connection(batch):
        batch.http_request.transport.close()

    mock_api.batches.after_create_hook = lambda batch: make_error_response(502)
    assert get_error_status(client.submit_batch, "a") == 502
    mock_api.batches.after_create_hook = close_connection
    with pytest.raises((openai.APIConnectionError, anthropic.APIConnectionError)):
        client.submit_batch("b")
    assert [client.get_results(batch) for batch in client.batches.list()] == [
        {"r0": "B"},
        {"r0": "A"},
    ]
