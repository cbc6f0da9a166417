"""Runs symbolic comparisons in the worker subprocess, from any thread."""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress

from evalfleet_schemas.errors import EvalfleetError
from evalfleet_tasks.protocols import UnscorableError

TIMEOUT_SECONDS = 5.0
_WORKER_COMMAND = (sys.executable, "-P", "-m", "evalfleet_tasks.equivalence.worker")


class SymbolicComparator:
    """Starts the worker on first use, restarts it after it exits, and caches its results."""

    def __init__(self, timeout: float = TIMEOUT_SECONDS) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._results: dict[tuple[str, str], bool | None] = {}
        atexit.register(self.close)

    def compare(self, prediction: str, gold: str) -> bool:
        """Raise UnscorableError if the comparison exceeds the time or memory limit."""
        with self._lock:
            if (prediction, gold) not in self._results:
                self._results[prediction, gold] = self._send_request(prediction, gold)
            result = self._results[prediction, gold]
        if result is None:
            raise UnscorableError(
                f"comparing {prediction!r:.80} with the gold value {gold!r:.80} "
                f"exceeded the limit of {self._timeout:g} s or the memory limit"
            )
        return result

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _send_request(self, prediction: str, gold: str) -> bool | None:
        try:
            process = self._get_process()
            assert process.stdin and process.stdout
            print(json.dumps([prediction, gold, self._timeout]), file=process.stdin, flush=True)
            response = process.stdout.readline()
        except BaseException:
            self.close()  # an unread response would be attributed to the next request
            raise
        if not response:
            self.close()
            return None
        return bool(json.loads(response))

    def _get_process(self) -> subprocess.Popen[str]:
        if self._process and self._process.poll() is None:
            return self._process
        self.close()
        self._process = subprocess.Popen(
            _WORKER_COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C must not look like an exceeded limit
        )
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise EvalfleetError(
                "the math-verify subprocess did not start; "
                f"run `{' '.join(_WORKER_COMMAND)}` to see the cause"
            )
        return self._process
