"""Entry point of the command line. Heavy modules are imported only when a command needs them."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn
lazy import traceback

from evalfleet.cli.arguments import build_parser
from evalfleet.cli.exit_codes import EXIT_CRASHED, EXIT_INCOMPLETE
from evalfleet.cli.streams import protect_standard_streams
from evalfleet.defaults import GC_THRESHOLDS
lazy from evalfleet.cli.commands import execute_command


def main(argv: Sequence[str] | None = None) -> NoReturn:
    gc.set_threshold(*GC_THRESHOLDS)
    # By default Polars' allocator keeps freed memory for 1.5 s, adding 25% to a large run's peak.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:100,muzzy_decay_ms:0")
    try:
        with protect_standard_streams():
            exit_code = _run_command(argv)
    finally:
        # Skip the garbage collection at exit, unless torch would report the objects as leaks.
        if "torch" not in sys.modules:
            gc.freeze()
    sys.exit(exit_code)


def _run_command(argv: Sequence[str] | None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return execute_command(arguments)
    except KeyboardInterrupt:
        return EXIT_INCOMPLETE
    except BaseException:  # includes a plugin's SystemExit, and a panic in a Rust extension
        traceback.print_exc()
        return EXIT_CRASHED
