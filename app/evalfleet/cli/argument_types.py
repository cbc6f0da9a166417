"""Converters for argparse's `type=`. Each raises ArgumentTypeError for an invalid value."""

import os
import re
from argparse import ArgumentTypeError

from evalfleet.durations import parse_duration


def parse_count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9]\d{0,11}", text):
        raise ArgumentTypeError(f"{text!r} is not an integer above 0")
    return int(text)


def parse_dollars(text: str) -> float:
    if not re.fullmatch(r"\$?\d{0,12}\.?\d+(e-\d+)?", text):
        raise ArgumentTypeError(f"{text!r} is not an amount in dollars, such as 50 or 0.25")
    return float(text.removeprefix("$"))


def parse_rate(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def parse_seconds(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def parse_margin(text: str) -> float:
    if not re.fullmatch(r"0?\.\d+|0", text):
        raise ArgumentTypeError(f"{text!r} is not a fraction from 0 to below 1, such as 0.02")
    return float(text)


def parse_gate_margin(text: str) -> float:
    """The limit depends on the metric, so `compare_cells` checks it."""
    if not re.fullmatch(r"\d{0,30}\.?\d{1,30}(e-\d\d?)?", text):
        raise ArgumentTypeError(f"{text!r} is not a number of at least 0, such as 0.02")
    return float(text)


def parse_run_selector(text: str) -> tuple[str, dict[str, str]]:
    """Split `DIR[:AXIS=VALUE,...]` into the directory and the axis values."""
    match = re.fullmatch(r"(.+?):(\w+=.*)", text)
    if not match or os.path.isdir(text):
        return text, {}
    directory, assignments = match.groups()
    return directory, dict(map(parse_axis_value, re.split(r",(?=\w+=)", assignments)))


def parse_axis_value(text: str) -> tuple[str, str]:
    axis, separator, value = text.partition("=")
    if not separator:
        raise ArgumentTypeError(f"{text!r} is not AXIS=VALUE, such as shots=0")
    return axis, value
