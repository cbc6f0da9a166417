"""Entry point of `python -m evalfleet`."""

from evalfleet.cli.main import main

main()
