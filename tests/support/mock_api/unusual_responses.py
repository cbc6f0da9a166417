"""Unusual provider responses, in both wire formats.

Each public function takes a `RecordedRequest` and returns a response, so it can be assigned to
`MockApiServer.fault_hook` or `MockBatchApi.request_fault_hook`, or called from either. The tuples
at the end group them by expected outcome.
"""

from aiohttp import web

from tests.support.mock_api.billing import MockApiError

TOOL_NAME, TOOL_ARGUMENTS = "get_weather", '{"city": "Oslo"}'
FAILED_GENERATION = '{"label": "unterminated'


def _bill_and_respond(request, **overrides):
    return web.json_response(request.mock_api.bill_and_build_body(request, **overrides))


def _build_error(request, status, message, **fields):
    body = MockApiError(status, message).build_body(request.is_anthropic)
    body["error"] |= fields
    return web.json_response(body, status=status)


def null_content(request):
    """Respond with null content, a null finish reason and zero usage."""
    if request.is_anthropic:
        usage = {"input_tokens": 0, "output_tokens": 0}
        body = {"type": "message", "content": [], "stop_reason": None}
    else:
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        message = {"role": "assistant", "content": None}
        body = {"choices": [{"index": 0, "message": message, "finish_reason": None}]}
    return web.json_response(body | {"usage": usage})


def error_inside_http_200(request):
    return web.json_response(
        MockApiError(503, "Upstream is unavailable", code=503).build_body(request.is_anthropic)
    )


def internal_server_error(request):
    return _build_error(request, 500, "Internal server error")


def unbilled_bad_gateway(request):
    return _build_error(request, 502, "Bad gateway")


def aborted(request):
    return _bill_and_respond(request, content="Ye", finish_reason="aborted")


def insufficient_system_resource(request):
    return _bill_and_respond(request, content="N", finish_reason="insufficient_system_resource")


def schema_enforcement_failed(request):
    return _bill_and_respond(request, content='{"la', finish_reason="schema_enforcement_failed")


def paused_turn(request):
    return _bill_and_respond(request, content="Searching.", finish_reason="pause_turn")


def billed_null_content(request):
    return _bill_and_respond(request, content=None, finish_reason=None)


def billed_bad_gateway(request):
    """The upstream server finished, and the gateway lost its response."""
    request.mock_api.bill_and_build_body(request)
    return _build_error(request, 502, "Bad gateway")


def billed_gateway_timeout(request):
    request.mock_api.bill_and_build_body(request)
    return _build_error(request, 504, "Gateway timeout")


def _respond_with_token_counts(request, count):
    if request.is_anthropic:
        names = ("input_tokens", "output_tokens")
    else:
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
    return _bill_and_respond(request, usage=dict.fromkeys(names, count))


def negative_usage(request):
    return _respond_with_token_counts(request, -1)


def fractional_usage(request):
    return _respond_with_token_counts(request, 20.5)


def huge_usage(request):
    return _respond_with_token_counts(request, 2**64 - 1)


def non_numeric_usage(request):
    return _respond_with_token_counts(request, "unknown")


def usage_as_strings(request):
    """Report the true counts as strings ("20"), so a client that parses them matches the bill."""
    body = request.mock_api.bill_and_build_body(request)
    for name, value in body["usage"].items():
        if isinstance(value, int):
            body["usage"][name] = str(value)
    return web.json_response(body)


def more_cached_than_input_tokens(request):
    # Anthropic reports cache reads in addition to input tokens, so only the size is implausible.
    if request.is_anthropic:
        return _bill_and_respond(request, usage={"cache_read_input_tokens": 10**9})
    return _bill_and_respond(request, usage={"prompt_tokens_details": {"cached_tokens": 10**9}})


def missing_usage(request):
    return _bill_and_respond(request, usage=None)


def wrong_metadata_types(request):
    body = request.mock_api.bill_and_build_body(request, logprobs="none")
    return web.json_response(body | {"usage": [20], "model": 7, "system_fingerprint": {"id": 1}})


def eos_finish_reason(request):
    return _bill_and_respond(request, finish_reason="eos")


def end_turn_finish_reason(request):
    return _bill_and_respond(request, finish_reason="end_turn")


def null_finish_reason(request):
    return _bill_and_respond(request, finish_reason=None)


def content_filter(request):
    return _bill_and_respond(request, content=None, finish_reason="content_filter")


def recitation_filter(request):
    return _bill_and_respond(request, content="Yes", finish_reason="content_filter: RECITATION")


def _build_policy_error(request, code):
    return _build_error(request, 400, "The request was rejected.", code=code)


def invalid_prompt_error(request):
    return _build_policy_error(request, "invalid_prompt")


def cyber_policy_error(request):
    return _build_policy_error(request, "cyber_policy")


def bio_policy_error(request):
    return _build_policy_error(request, "bio_policy")


def output_blocked_error(request):
    return _build_error(request, 400, "Output blocked by content filtering policy")


def content_risk_error(request):
    return _build_error(request, 400, "Content Exists Risk", code="invalid_request_error")


def _build_generation_error(request, code):
    """Groq generates, and bills, before it validates. The error reports no usage."""
    request.mock_api.bill_and_build_body(request, content=FAILED_GENERATION)
    return _build_error(
        request, 400, "Invalid output", code=code, failed_generation=FAILED_GENERATION
    )


def json_validate_failed_error(request):
    return _build_generation_error(request, "json_validate_failed")


def tool_use_failed_error(request):
    return _build_generation_error(request, "tool_use_failed")


def tool_call(request):
    function = {"name": TOOL_NAME, "arguments": TOOL_ARGUMENTS}
    tool_calls = [{"id": "call_1", "type": "function", "function": function}]
    return _bill_and_respond(
        request, content=None, tool_calls=tool_calls, finish_reason="tool_calls"
    )


def empty_text(request):
    """The model itself finished without any text."""
    return _bill_and_respond(request, content="", finish_reason="stop")


# A retry must give the normal answer.
RETRIED_UNBILLED = (
    null_content,
    error_inside_http_200,
    internal_server_error,
    unbilled_bad_gateway,
)
INTERRUPTED = (
    aborted,
    insufficient_system_resource,
    schema_enforcement_failed,
    paused_turn,
    billed_null_content,
)
BILLED_GATEWAY_ERRORS = (billed_bad_gateway, billed_gateway_timeout)
RETRIED_BILLED = INTERRUPTED + BILLED_GATEWAY_ERRORS
RETRIED = RETRIED_UNBILLED + RETRIED_BILLED

# These carry the normal answer, and are billed once.
INVALID_USAGE = (
    negative_usage,
    fractional_usage,
    huge_usage,
    non_numeric_usage,
    more_cached_than_input_tokens,
    missing_usage,
    wrong_metadata_types,
)
ORDINARY_FINISH_REASONS = (eos_finish_reason, end_turn_finish_reason, null_finish_reason)
ANSWERED = (*INVALID_USAGE, usage_as_strings, *ORDINARY_FINISH_REASONS)

# With any of these, a run's scores equal those of a fault-free run.
SCORE_PRESERVING = RETRIED + ANSWERED

# These replace the answer, so a soak test must choose them by item and not at random.
FILTER_FINISH_REASONS = (content_filter, recitation_filter)  # billed
FILTER_ERRORS = (  # not billed
    invalid_prompt_error,
    cyber_policy_error,
    bio_policy_error,
    output_blocked_error,
    content_risk_error,
)
REFUSALS = FILTER_FINISH_REASONS + FILTER_ERRORS
INVALID_GENERATIONS = (json_validate_failed_error, tool_use_failed_error)  # billed
SCORE_CHANGING = (*REFUSALS, *INVALID_GENERATIONS, tool_call, empty_text)
