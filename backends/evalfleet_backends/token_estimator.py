"""Estimates token counts without a tokenizer, calibrating itself on the reported usage."""

from collections.abc import Sequence
from math import sumprod

from evalfleet_backends.protocols import TokenCountRule
from evalfleet_schemas.messages import Message, list_texts
from evalfleet_schemas.requests import Response

# The regression's feature vector: counts of ASCII characters, other characters and messages.
type PromptSize = tuple[float, float, float]
type QuotaUsage = dict[str, float]  # by meter, named like the fields of Limits

_PRIOR_WEIGHTS = (0.25, 1.0, 4.0)  # tokens per unit of each feature
_PRIOR_STDDEVS = (0.1, 0.5, 20.0)
_PRIOR_OUTPUT_TOKENS = 256.0
_DRIFT_VARIANCES = tuple((stddev / 200) ** 2 for stddev in _PRIOR_STDDEVS)  # prompts may change
_RELATIVE_NOISE = 0.03  # of a token count
_MIN_SMOOTHING_FACTOR = 0.05
_ESTIMATE_MARGIN = 1.05
_UNCALIBRATED_MARGIN = 1.2
# After this many responses, only one in _SAMPLING_INTERVAL updates the estimates.
_WARM_UP_RESPONSES = 200
_SAMPLING_INTERVAL = 8
_TOKEN_COUNT_RULES: tuple[TokenCountRule, ...] = ("sum", "larger", "used", "input")


def measure_prompt(messages: Sequence[Message]) -> PromptSize:
    character_count = ascii_count = 0
    for text in list_texts(messages):
        character_count += len(text)
        ascii_count += len(text if text.isascii() else text.encode("ascii", "ignore"))
    return ascii_count, character_count - ascii_count, len(messages)


class TokenEstimator:
    """Fits input tokens to prompt size by recursive least squares, and averages output tokens."""

    def __init__(self, exempts_cached_tokens: bool = False) -> None:
        self._weights = list(_PRIOR_WEIGHTS)
        self._covariance = [[0.0] * len(_PRIOR_STDDEVS) for _ in _PRIOR_STDDEVS]
        for index, stddev in enumerate(_PRIOR_STDDEVS):
            self._covariance[index][index] = stddev**2
        self._exempts_cached_tokens = exempts_cached_tokens
        self._response_count = 0
        self._mean_output_tokens = _PRIOR_OUTPUT_TOKENS
        self._exempt_fraction = 0.0  # of input tokens

    def estimate_input_tokens(self, size: PromptSize) -> float:
        weights = self._weights
        return max(1.0, weights[0] * size[0] + weights[1] * size[1] + weights[2] * size[2])

    @property
    def overestimate_factor(self) -> float:
        """The factor by which `estimate_quota_usage` may exceed the actual usage."""
        return _ESTIMATE_MARGIN * (1.0 if self._response_count else _UNCALIBRATED_MARGIN)

    def estimate_quota_usage(
        self, size: PromptSize, max_output_tokens: int | None, rule: TokenCountRule
    ) -> QuotaUsage:
        """Return the quota to reserve for a request, with a margin until usage is reported."""
        margin = 1.0 if self._response_count else _UNCALIBRATED_MARGIN
        input_tokens = self.estimate_input_tokens(size) * margin * (1 - self._exempt_fraction)
        output_tokens = self._mean_output_tokens
        if max_output_tokens:
            output_tokens = min(output_tokens, max_output_tokens)
        return compute_quota_usage(rule, input_tokens, output_tokens, max_output_tokens)

    def measure_quota_usage(
        self, response: Response, max_output_tokens: int | None, rule: TokenCountRule
    ) -> QuotaUsage:
        """Return the quota that `response` consumed, according to its reported usage."""
        exempt_tokens = response.cached_tokens if self._exempts_cached_tokens else 0
        input_tokens = response.input_tokens - exempt_tokens
        return compute_quota_usage(rule, input_tokens, response.output_tokens, max_output_tokens)

    def estimate_missing_usage(self, size: PromptSize, response: Response) -> Response:
        """Return a Response with only estimated token counts, for one that reports no usage."""
        output_size = measure_prompt([("assistant", response.reasoning + response.text)])
        return Response(
            input_tokens=round(self.estimate_input_tokens(size)),
            output_tokens=round(self.estimate_input_tokens(output_size)),
        )

    def infer_token_count_rule(
        self,
        consumed_tokens: float,
        response: Response,
        max_output_tokens: int | None,
        assumed_rule: TokenCountRule,
    ) -> TokenCountRule:
        """Return the rule under which `response` accounts for `consumed_tokens`.

        `response` must be the first on an unused quota. `assumed_rule` wins ties, and is also
        returned if no rule matches.
        """
        errors = {}
        for rule in _TOKEN_COUNT_RULES:
            usage = self.measure_quota_usage(response, max_output_tokens, rule)
            errors[rule] = abs(usage["tpm"] - consumed_tokens)
        best_rule = min((assumed_rule, *_TOKEN_COUNT_RULES), key=errors.__getitem__)
        tolerance = 2 + _RELATIVE_NOISE * consumed_tokens
        return best_rule if errors[best_rule] <= tolerance else assumed_rule

    def record_usage(self, size: PromptSize, response: Response) -> None:
        """Update the estimates from the reported usage of a prompt of `size`."""
        self._response_count += 1
        if self._response_count > _WARM_UP_RESPONSES and self._response_count % _SAMPLING_INTERVAL:
            return
        smoothing = max(1 / self._response_count, _MIN_SMOOTHING_FACTOR)
        self._mean_output_tokens += smoothing * (response.output_tokens - self._mean_output_tokens)
        if self._exempts_cached_tokens:
            cached_fraction = response.cached_tokens / response.input_tokens
            self._exempt_fraction += smoothing * (cached_fraction - self._exempt_fraction)
        self._update_weights(size, response.input_tokens)

    def _update_weights(self, size: PromptSize, input_tokens: int) -> None:
        """Apply one step of recursive least squares."""
        gain_numerators = [sumprod(row, size) for row in self._covariance]
        noise_variance = (1 + _RELATIVE_NOISE * input_tokens) ** 2
        residual_variance = noise_variance + sumprod(gain_numerators, size)
        residual = input_tokens - self.estimate_input_tokens(size)
        for row, row_numerator in enumerate(gain_numerators):
            gain = row_numerator / residual_variance
            self._weights[row] += gain * residual
            for column, column_numerator in enumerate(gain_numerators):
                self._covariance[row][column] -= gain * column_numerator
            self._covariance[row][row] += _DRIFT_VARIANCES[row]


def compute_quota_usage(
    rule: TokenCountRule, input_tokens: float, output_tokens: float, max_output_tokens: int | None
) -> QuotaUsage:
    """Return what one request counts against each rate limit."""
    if rule == "input":
        total_tokens = input_tokens
    elif rule == "used" or not max_output_tokens:
        total_tokens = input_tokens + output_tokens
    elif rule == "larger":
        total_tokens = max(input_tokens, max_output_tokens)
    else:
        total_tokens = input_tokens + max_output_tokens
    return {"rpm": 1, "tpm": total_tokens, "input_tpm": input_tokens, "output_tpm": output_tokens}
