"""Estimates the tokens, cost and duration of one model's uncached requests."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from evalfleet_backends.cost import CostCalculator
from evalfleet_backends.registry import get_capabilities
from evalfleet_backends.token_estimator import TokenEstimator, compute_quota_usage, measure_prompt
from evalfleet_schemas.messages import list_texts
from evalfleet_schemas.price import BATCH_PRICE_FACTOR
from evalfleet_schemas.requests import ModelBinding, Request, Response

MAX_SAMPLED_RESPONSES = 2000  # stored responses to read per request group
_DEFAULT_OUTPUT_TOKENS = 256
# The shortest prefix that a provider is assumed to cache, until responses show otherwise.
_MIN_CACHEABLE_PREFIX_TOKENS = 1024
# This many responses without cached tokens show that a group's prompts are not cached.
_MIN_SAMPLES_WITHOUT_CACHING = 20
_PREFIX_ESTIMATE_TOLERANCE = 1.2  # a prefix may have this multiple of its estimated tokens


@dataclass
class RequestGroupStats:
    """Token statistics of the requests of one cell or step.

    The `estimated_` fields are computed from text length. The sampled responses' reported usage
    corrects them.
    """

    uncached_count: int = 0
    estimated_uncached_tokens: float = 0
    estimated_prefix_tokens: float = 0  # of the prefix that the group's prompts share
    sampled_count: int = 0
    estimated_sampled_tokens: float = 0
    input_tokens: int = 0  # reported by the sampled responses
    output_tokens: int = 0
    max_cached_tokens: int = 0  # the largest prompt-cache read among the sampled responses


@dataclass(frozen=True, kw_only=True)
class ModelEstimate:
    """A row of `Plan.models`, named as its columns are. Amounts cover uncached requests only."""

    calls: int
    cached: int
    to_send: int
    input_tokens: int
    output_tokens: int
    most_output_tokens: int | None  # None if the model has no `max_tokens`
    cost: float | None  # None if the price is unknown
    most_cost: float | None  # None if the price or the longest reply is unknown
    least_seconds: float | None
    pilot: int  # the number of stored responses on which the estimate is based


class CostEstimator:
    """Accumulates one binding's requests with `add_request`; `build_estimate` sums them."""

    def __init__(self, binding: ModelBinding, use_batch_api: bool) -> None:
        self._binding = binding
        self._uses_batch_api = use_batch_api and binding.is_billed
        self._groups: defaultdict[object, RequestGroupStats] = defaultdict(RequestGroupStats)
        self._cost_calculator = CostCalculator(binding)
        self._estimate_tokens = TokenEstimator().estimate_input_tokens
        self._request_count = 0
        self._max_cost = 0.0

    def needs_sample(self, group_id: object) -> bool:
        """Return whether another stored response of this group is worth reading."""
        sampled_count = self._groups[group_id].sampled_count
        return self._binding.has_token_estimates and sampled_count < MAX_SAMPLED_RESPONSES

    def add_request(
        self, group_id: object, request: Request, is_cached: bool, response: Response | None
    ) -> None:
        """Count a request. `response` is its stored response, if that was read as a sample."""
        self._request_count += 1
        group = self._groups[group_id]
        if not is_cached:
            group.uncached_count += 1
        if not self._binding.has_token_estimates:
            return
        if request.shared_prefix_length and not group.estimated_prefix_tokens:
            text = "".join(list_texts(request.messages))[: request.shared_prefix_length]
            group.estimated_prefix_tokens = self._estimate_tokens(measure_prompt([("user", text)]))
        if not is_cached:
            prompt_size = measure_prompt(request.messages)
            group.estimated_uncached_tokens += self._estimate_tokens(prompt_size)
            self._max_cost += self._cost_calculator.compute_max_request_spend(
                request.messages, self._uses_batch_api
            ).dollars
        elif response and response.input_tokens:
            prompt_size = measure_prompt(request.messages)
            group.sampled_count += 1
            group.estimated_sampled_tokens += self._estimate_tokens(prompt_size)
            group.input_tokens += response.input_tokens
            group.output_tokens += response.output_tokens
            group.max_cached_tokens = max(group.max_cached_tokens, response.cached_tokens)

    def build_estimate(
        self, header_limits: Mapping[str, float], requests_per_second: float | None
    ) -> ModelEstimate:
        """Sum the requests added so far.

        `header_limits` are the rate limits that the provider last reported, and
        `requests_per_second` is the throughput of the model's last run.
        """
        binding = self._binding
        overall = self._sum_groups()
        usage = self._estimate_total_usage(overall)
        uncached_count = overall.uncached_count

        is_free = not (binding.is_billed and uncached_count)
        is_cost_known = is_free or bool(binding.price)
        is_cost_bounded = is_free or bool(binding.price and binding.max_output_tokens)
        price_factor = BATCH_PRICE_FACTOR if self._uses_batch_api else 1
        max_output_tokens: int | None = 0
        if binding.has_token_estimates:
            per_request = binding.max_output_tokens
            max_output_tokens = None if per_request is None else per_request * uncached_count
        return ModelEstimate(
            calls=self._request_count,
            cached=self._request_count - uncached_count,
            to_send=uncached_count,
            input_tokens=round(usage["input"]),
            output_tokens=round(usage["output"]),
            most_output_tokens=max_output_tokens,
            cost=usage["cost"] * price_factor if is_cost_known else None,
            most_cost=self._max_cost if is_cost_bounded else None,
            least_seconds=self._estimate_min_seconds(
                usage, uncached_count, header_limits, requests_per_second
            ),
            pilot=overall.sampled_count,
        )

    def _sum_groups(self) -> RequestGroupStats:
        overall = RequestGroupStats()
        for group in self._groups.values():
            overall.uncached_count += group.uncached_count
            overall.sampled_count += group.sampled_count
            overall.estimated_sampled_tokens += group.estimated_sampled_tokens
            overall.input_tokens += group.input_tokens
            overall.output_tokens += group.output_tokens
        return overall

    def _estimate_total_usage(self, overall: RequestGroupStats) -> defaultdict[str, float]:
        """Sum `_estimate_request_usage` over all uncached requests."""
        totals: defaultdict[str, float] = defaultdict(float)
        for group in self._groups.values():
            if group.estimated_uncached_tokens:
                sample = group if group.sampled_count else overall
                for name, amount in self._estimate_request_usage(group, sample).items():
                    totals[name] += amount * group.uncached_count
        return totals

    def _estimate_request_usage(
        self, group: RequestGroupStats, sample: RequestGroupStats
    ) -> dict[str, float]:
        """Return `input`, `output`, `cost` and each rate-limit meter for a mean uncached request.

        The responses in `sample` calibrate the token estimates.
        """
        binding = self._binding
        provider = get_capabilities(binding.target)
        if sample.sampled_count:
            token_scale = sample.input_tokens / sample.estimated_sampled_tokens
            output_tokens = sample.output_tokens / sample.sampled_count
        else:
            token_scale = 1
            output_tokens = min(
                binding.max_output_tokens or _DEFAULT_OUTPUT_TOKENS, _DEFAULT_OUTPUT_TOKENS
            )
        input_tokens = token_scale * group.estimated_uncached_tokens / group.uncached_count
        cached_tokens = self._estimate_cached_tokens(group, token_scale)
        exempt_tokens = cached_tokens if provider.exempts_cached_tokens else 0
        quota_usage = compute_quota_usage(
            provider.token_count_rule,
            input_tokens - exempt_tokens,
            output_tokens,
            binding.max_output_tokens,
        )
        cost = self._cost_calculator.compute_cost(input_tokens, output_tokens, cached_tokens)
        return {"input": input_tokens, "output": output_tokens, "cost": cost, **quota_usage}

    def _estimate_cached_tokens(self, group: RequestGroupStats, token_scale: float) -> float:
        """Return the tokens per request that the provider's prompt cache is expected to serve."""
        prefix_tokens = token_scale * group.estimated_prefix_tokens
        if group.max_cached_tokens or group.sampled_count >= _MIN_SAMPLES_WITHOUT_CACHING:
            return min(group.max_cached_tokens, _PREFIX_ESTIMATE_TOLERANCE * prefix_tokens)
        has_prompt_cache = self._binding.use_cache_breakpoints or any(
            other.max_cached_tokens for other in self._groups.values()
        )
        if has_prompt_cache and prefix_tokens >= _MIN_CACHEABLE_PREFIX_TOKENS:
            return prefix_tokens
        return 0

    def _estimate_min_seconds(
        self,
        usage: Mapping[str, float],
        uncached_count: int,
        header_limits: Mapping[str, float],
        requests_per_second: float | None,
    ) -> float | None:
        """Return the duration at the tightest rate limit, or else at the last run's throughput."""
        if self._uses_batch_api:
            return None
        if not uncached_count:
            return 0
        configured_limits = self._binding.limits.model_dump(
            exclude_none=True, exclude={"concurrency", "group"}
        )
        durations: list[float] = [
            60 * usage[meter] / per_minute
            for meter, per_minute in (*header_limits.items(), *configured_limits.items())
            if usage.get(meter)
        ]
        if durations:
            return max(durations)
        return uncached_count / requests_per_second if requests_per_second else None
