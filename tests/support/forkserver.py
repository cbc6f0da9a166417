"""Runs CLI commands through a forkserver with preloaded modules, to avoid their import time."""

import multiprocessing
import os
import sys

from evalfleet.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "evalfleet.cli.commands",
        "evalfleet.execution.runner",
        "evalfleet_backends.http.transport",
        "structlog",
    ]
)


def run_forked_command(arguments, log_path, cwd, env, timeout):
    """Run the CLI, and return its exit code, or None on timeout.

    Its output goes to `log_path` with the suffixes .out and .err.
    """
    process = _CONTEXT.Process(target=_execute_command, args=(arguments, log_path, cwd, env))
    process.start()
    try:
        process.join(timeout)
        return process.exitcode
    finally:
        process.kill()


def _execute_command(arguments, log_path, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for stream, suffix in ((sys.stdout, ".out"), (sys.stderr, ".err")):
        os.dup2(os.open(log_path.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), stream.fileno())
    main(arguments)
