"""Maps HTTP error responses (429, 5xx and others) to an ErrorAction and an ErrorCode.

The patterns apply to every provider, because gateways forward their upstream providers' errors.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.apis.json_values import coerce_string, parse_json
from evalfleet_backends.http.rate_limit_headers import parse_duration, parse_retry_after
from evalfleet_schemas.requests import Response

_OUT_OF_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_not_active|billing_error"
    r"|_spend_limit_(exceeded|reached)|organization_usage_limit_exceeded"
    r"|you have reached your specified|credit balance is too low"
)
_FILTER_CODES = (
    "content_filter",
    "content_policy_violation",
    "invalid_prompt",
    "cyber_policy",
    "bio_policy",
    "data_inspection_failed",
)
_FILTER_MESSAGES = ("output blocked by content filtering policy", "content exists risk")
_INVALID_GENERATION_CODES = ("json_validate_failed", "tool_use_failed")
_PROMPT_TOO_LONG = re.compile(
    r"context[_ ](length|size|window)|prompt is too long|too many tokens"
    r"|tokens \+ `?max_new_tokens`? must be"
)
_OLLAMA_TOO_LONG = "input length exceeds the context length"  # some versions send it with HTTP 500
_UNSUPPORTED = re.compile(
    r"unsupported[_ ](parameter|value)|unknown[_ ](parameter|name|field)|unrecognized"
    r"|not (supported|permitted)|does not support|deprecated"
)
_MODEL_NOT_FOUND = re.compile(r"model_not_found|not a valid model|model not exist|invalid model")
_INVALID_KEY = re.compile(r"api_key_invalid|api key not valid|anthropic-workspace-id")
_RETRY_DELAY = re.compile(r'"retrydelay": "([^"]+)"|try again in ([\d.hms]*[hms])')
_REQUEST_LIMIT = re.compile(r'"requests"|\(rpm\)|requests ?per ?min')
_MAX_MESSAGE_LENGTH = 300
_MAX_SEARCHED_LENGTH = 20_000
_STATUS_BY_ERROR_TYPE = {
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "model_not_found": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
}


def parse_error_response(
    status: int, headers: Mapping[str, str], body: str, sent_params: Collection[str] = ()
) -> BackendError | Response:
    """Classify an error, or return a Response if it is a content filter's or the model's output.

    `sent_params` names the request's parameters. Only an error that names one of them is taken to
    apply to all requests of the binding.
    """
    error = _extract_error_object(body)
    message = " ".join(str(error.get("message") or body).split())[:_MAX_MESSAGE_LENGTH]
    error_text = (json.dumps(error) if error else body)[:_MAX_SEARCHED_LENGTH].lower()
    if status < 300:
        status = _get_embedded_status(error)
    if response := _extract_response(error, message, status, error_text):
        return response

    retry_after = parse_retry_after(headers)
    if retry_after is None and (match := _RETRY_DELAY.search(error_text)):
        retry_after = parse_duration(match[1] or match[2])
    action, code = _classify_error(status, error_text, retry_after, sent_params)
    is_permanent = action in (ErrorAction.FAIL, ErrorAction.STOP)
    should_retry = headers.get("x-should-retry")
    if should_retry == "true" and is_permanent:
        action = ErrorAction.RETRY
    elif should_retry == "false" and not is_permanent:
        action = ErrorAction.FAIL
    if code is ErrorCode.INVALID_KEY and "anthropic-workspace-id" in error_text:
        message += "; set ANTHROPIC_WORKSPACE_ID"
    meter = "rpm" if _REQUEST_LIMIT.search(error_text) else None
    return BackendError(
        action, code, f"HTTP {status}: {message}", retry_after, meter, status=status
    )


def _extract_response(
    error: dict[str, Any], message: str, status: int, error_text: str
) -> Response | None:
    """Return the refusal or the invalid generation that an error stands for, if any."""
    match error:
        case {"metadata": {"raw": str(upstream_body)}}:  # OpenRouter wraps the upstream error
            error = _extract_error_object(upstream_body) or error
    code = error.get("code")
    if code in _INVALID_GENERATION_CODES:
        text = coerce_string(error.get("failed_generation"))
        return Response(text=text, is_empty=not text)
    is_filtered = (
        code in _FILTER_CODES
        or error.get("type") in _FILTER_CODES
        or coerce_string(error.get("message")).lower().startswith(_FILTER_MESSAGES)
        or (status == 403 and "flagged" in error_text and "moderation" in error_text)  # OpenRouter
    )
    return Response(text=message, finish="refusal") if is_filtered else None


def _classify_error(
    status: int, error_text: str, retry_after: float | None, sent_params: Collection[str]
) -> tuple[ErrorAction, ErrorCode]:
    """Classify an error by its status and its lower-case body. The first match applies."""
    if status == 402 and retry_after is not None:
        return ErrorAction.THROTTLE, ErrorCode.CREDIT_RESERVED
    if status == 402 or _OUT_OF_CREDIT.search(error_text):
        return ErrorAction.STOP, ErrorCode.OUT_OF_CREDIT
    if status == 413 or "request too large" in error_text:
        return ErrorAction.FAIL, ErrorCode.REQUEST_TOO_LARGE
    if status == 429:
        if re.search(r"per ?day|per-day|\([rt]pd\)", error_text):
            return ErrorAction.OUTAGE, ErrorCode.DAILY_QUOTA
        return ErrorAction.THROTTLE, ErrorCode.RATE_LIMITED
    # Together reports a long prompt with 403.
    if (status == 403 and _PROMPT_TOO_LONG.search(error_text)) or _OLLAMA_TOO_LONG in error_text:
        return ErrorAction.FAIL, ErrorCode.PROMPT_TOO_LONG
    if status in (408, 409) or status >= 500:
        return ErrorAction.RETRY, ErrorCode.SERVER_ERROR
    if status in (401, 403) or _INVALID_KEY.search(error_text):
        return ErrorAction.STOP, ErrorCode.INVALID_KEY
    if _PROMPT_TOO_LONG.search(error_text):
        return ErrorAction.FAIL, ErrorCode.PROMPT_TOO_LONG
    if status == 404 and "requested parameters" in error_text:  # OpenRouter's require_parameters
        return ErrorAction.STOP, ErrorCode.UNSUPPORTED_PARAMETER
    if status in (404, 405) or _MODEL_NOT_FOUND.search(error_text):
        return ErrorAction.STOP, ErrorCode.MODEL_NOT_FOUND
    if status < 400:
        return ErrorAction.STOP, ErrorCode.REDIRECTED
    if _UNSUPPORTED.search(error_text) and any(name.lower() in error_text for name in sent_params):
        if "max_tokens" in error_text and "max_completion_tokens" in error_text:
            return ErrorAction.STOP, ErrorCode.MAX_TOKENS_RENAMED
        return ErrorAction.STOP, ErrorCode.UNSUPPORTED_PARAMETER
    return ErrorAction.FAIL, ErrorCode.REQUEST_REJECTED


def _extract_error_object(body: str) -> dict[str, Any]:
    try:
        parsed = parse_json(body)
    except ValueError, RecursionError:
        return {}
    if isinstance(parsed, list) and parsed:
        parsed = parsed[0]
    if not isinstance(parsed, dict):
        return {}
    match parsed:
        case {"error": dict(error)} | {"choices": [{"error": dict(error)}, *_]}:
            return error
        case {"error": str(message)} | {"detail": str(message)}:
            return {"message": message}
    return parsed if "message" in parsed else {}


def _get_embedded_status(error: dict[str, Any]) -> int:
    """Return the status of an error in an HTTP 200 body, or 502 if it is not recognized."""
    code = str(error.get("code"))
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return _STATUS_BY_ERROR_TYPE.get(code) or _STATUS_BY_ERROR_TYPE.get(str(error.get("type")), 502)
