"""The mock API's rate limiting algorithms: token bucket, fixed window and sliding window."""

import math
import time
from collections import deque


class MockRateLimit:
    """A limit of `per_minute` units, enforced over `window` seconds.

    `kind` is the algorithm: "bucket", "fixed" or "sliding".
    """

    def __init__(self, per_minute, window=1.0, kind="bucket", clock=time.monotonic):
        self.per_minute = per_minute
        self.window = window
        self.kind = kind
        self.clock = clock
        self.capacity = per_minute * window / 60
        self.used = 0.0
        self.updated_at = clock()
        self.started_at = None
        self.charges = deque()  # (timestamp, amount) pairs within the sliding window

    def _get_window_index(self, timestamp):
        return (timestamp - self.started_at) // self.window

    def _advance_clock(self):
        """Release the usage that has expired, and return the current time."""
        now = self.clock()
        if self.started_at is None:
            self.started_at = self.updated_at = now
        if self.kind == "bucket":
            self.used = max(0.0, self.used - (now - self.updated_at) * self.per_minute / 60)
        elif self.kind == "fixed":
            if self._get_window_index(now) != self._get_window_index(self.updated_at):
                self.used = 0.0
        else:
            while self.charges and self.charges[0][0] <= now - self.window:
                self.used -= self.charges.popleft()[1]
        self.updated_at = now
        return now

    def get_wait_seconds(self, amount):
        """Return the seconds until `amount` is within the limit, or 0 if it already is."""
        now = self._advance_clock()
        excess = self.used + amount - self.capacity
        if excess <= 1e-9:
            return 0
        if self.kind == "bucket":
            return excess * 60 / self.per_minute
        if self.kind == "fixed":
            return self.window - (now - self.started_at) % self.window
        for charged_at, charged_amount in self.charges:
            excess -= charged_amount
            if excess <= 0:
                return charged_at + self.window - now
        return self.window

    def charge(self, amount):
        self.used += amount
        if self.kind == "sliding":
            self.charges.append((self.updated_at, amount))

    def get_remaining(self):
        return max(0, math.floor(self.per_minute - self.used))
