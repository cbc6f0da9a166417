"""Rate and concurrency limits, shared by all workers through the store.

An HTTP 429 is handled in these steps:

1. The backend raises a `BackendError` whose action is THROTTLE; the code calls this a throttle.
   A daily quota is an OUTAGE instead, and exhausted credit a STOP.
2. `RequestExecutor` retries the request after its backoff or Retry-After.
3. `RateLimiter.record_throttle` reports it, and pauses all workers after several in a row.
4. `RateLimitState._handle_throttles` decides whether to decrease the shared rate.
5. `AdaptiveRate` holds the decreased rate, and raises it again over time.
"""
