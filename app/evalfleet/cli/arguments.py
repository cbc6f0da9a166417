"""The commands' options and help texts. `commands.py` implements the commands."""

import os
from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from evalfleet.cli.argument_types import (
    parse_axis_value,
    parse_count,
    parse_dollars,
    parse_gate_margin,
    parse_margin,
    parse_rate,
    parse_run_selector,
    parse_seconds,
)
from evalfleet.defaults import DEFAULT_OUTAGE_TIMEOUT


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "evalfleet",
        description="Find the best model, prompt and number of examples for your labelled data.",
        epilog="Exit status: 0 complete, 1 a gate failed, 2 bad input, 3 incomplete and resumable, "
        "4 a gate was inconclusive, 70 an unexpected error.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return subparsers.add_parser(name, help=summary, description=description)

    _add_init_options(add_command("init", "generate an experiment file from labelled data"))
    _add_run_options(add_command("run", "run or resume an experiment, and print its scores"))
    _add_plan_options(
        add_command("plan", "estimate a run's calls, cost and duration without sending anything")
    )
    _add_score_options(add_command("score", "score prediction files produced elsewhere"))
    _add_export_options(add_command("export", "write one cell's predictions as JSON Lines"))
    _add_report_options(add_command("report", "regenerate a run's report, in any format"))
    _add_compare_options(add_command("compare", "compare two runs or cells, item by item"))
    _add_worker_options(add_command("worker", "join a fleet and execute its calls"))
    _add_status_options(add_command("status", "show runs, workers, queues and rate-limit usage"))
    _add_cache_options(add_command("cache", "show, export, import or prune stored answers"))
    add_command("schema", "print the experiment file's JSON Schema, for editors")
    for command_parser in subparsers.choices.values():
        command_parser.add_argument(
            "--log-format",
            choices=["text", "json"],
            default=os.environ.get("EVALFLEET_LOG_FORMAT") or "text",
            help="format of the log on standard error (default: EVALFLEET_LOG_FORMAT, or text)",
        )
    return parser


def _add_init_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="path or URL of the labelled data")
    parser.add_argument("--out", metavar="FILE", help="file to write (default: experiment.yaml)")
    parser.add_argument(
        "--model", metavar="ID", help="provider/name (default: a model whose API key is set)"
    )
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="COLUMN",
        help="input column; repeat it for the prompts to show several (default: inferred)",
    )
    parser.add_argument(
        "--gold", metavar="COLUMN", help="column of correct answers (default: inferred)"
    )
    parser.add_argument(
        "--task",
        type=str.lower,
        metavar="TYPE",
        help="task type, such as classify, multilabel, regression or text (default: inferred)",
    )
    parser.add_argument(
        "--labels", metavar="FILE", help="the labels in order, or the names of numbered labels"
    )
    parser.add_argument(
        "--options",
        action="append",
        default=[],
        metavar="COLUMN",
        help="column that lists an item's options; repeat it for a column per option",
    )
    parser.add_argument(
        "--gold-is",
        choices=("letter", "text", "index", "number"),
        help="how gold names an option or a label: index counts from 0, number from 1",
    )
    parser.add_argument(
        "--columns",
        type=_parse_column_names,
        metavar="NAME,NAME",
        help="column names, for a file with no header",
    )
    parser.add_argument(
        "--encoding",
        default="utf-8",
        help="such as cp1252 or gbk (default: that of a byte-order mark, or utf-8)",
    )
    parser.add_argument("--sheet", help="worksheet to read from a workbook")
    parser.add_argument("--records", metavar="KEY", help="key under which JSON has its records")


def _parse_column_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise ArgumentTypeError(f"{text!r} is not a comma-separated list of distinct names")
    return names


def _add_run_options(parser: ArgumentParser) -> None:
    _add_grid_options(parser)
    parser.add_argument("--out", metavar="DIR", help="output directory (default: runs/NAME)")
    parser.add_argument(
        "--patience",
        type=parse_seconds,
        default=os.environ.get("EVALFLEET_PATIENCE") or DEFAULT_OUTAGE_TIMEOUT,
        metavar="TIME",
        help="timeout for an outage or an exhausted daily quota, such as 90s or 2d "
        "(default: EVALFLEET_PATIENCE, or 5m)",
    )
    parser.add_argument(
        "--holdout",
        action="store_true",
        help="after the run, score each dataset's best cell on its holdout",
    )
    parser.add_argument(
        "--max-cost",
        type=parse_dollars,
        metavar="USD",
        help="cap on the total cost of all runs of this experiment",
    )
    parser.add_argument(
        "--max-tokens",
        type=parse_count,
        metavar="N",
        help="cap on the total input and output tokens of all runs of this experiment",
    )
    parser.add_argument(
        "--stop-early", action="store_true", help="drop a cell once it is significantly worse"
    )
    parser.add_argument(
        "--margin",
        type=parse_margin,
        metavar="M",
        help="with --stop-early: stop once no cell can exceed the leader by more than M, "
        "such as 0.01",
    )
    _add_batch_option(parser)
    _add_redis_option(parser)


def _add_plan_options(parser: ArgumentParser) -> None:
    _add_grid_options(parser)
    _add_batch_option(parser)
    _add_redis_option(parser)
    _add_json_option(parser)


def _add_score_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="experiment that defines the task and data")
    parser.add_argument(
        "predictions", nargs="+", metavar="PREDICTIONS", help="files, in any supported data format"
    )
    parser.add_argument(
        "--dataset", metavar="NAME", help="dataset to score, if the experiment has several"
    )
    parser.add_argument(
        "--id",
        metavar="COLUMN",
        help="column that matches predictions to items (default: uuid, id or row)",
    )
    parser.add_argument("--column", metavar="COLUMN", help="column that holds the predictions")
    parser.add_argument(
        "--finish-column",
        metavar="COLUMN",
        help="column that holds each reply's finish reason, such as stop or length",
    )
    parser.add_argument("--out", metavar="DIR", help="output directory (default: runs/NAME-scored)")
    _add_input_options(parser)


def _add_export_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=parse_run_selector,
        metavar="DIR[:AXIS=VALUE,...]",
        help="a run's output directory, and the cell to export (default: the best)",
    )
    parser.add_argument(
        "fields",
        nargs="*",
        type=parse_axis_value,
        metavar="NAME=COLUMN",
        help="an output field and its source column, such as id=uuid",
    )
    parser.add_argument("--out", metavar="FILE", help="file to write (default: standard output)")


def _add_report_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR", help="a run's output directory")
    parser.add_argument(
        "--format",
        choices=["html", "markdown", "md", "latex", "csv", "json"],
        default="html",
        help="output format (default: html)",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="file to write (default: DIR/report.html for HTML, otherwise standard output)",
    )
    _add_repeatable_option(parser, "--by", "COLUMN", "also chart the scores by this data column")


def _add_compare_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "baseline", type=parse_run_selector, metavar="A", help="the baseline: DIR[:AXIS=VALUE,...]"
    )
    parser.add_argument(
        "candidate",
        type=parse_run_selector,
        metavar="B",
        help="the candidate, such as runs/x:shots=5",
    )
    parser.add_argument("--metric", help="metric to compare (default: the task's first)")
    parser.add_argument(
        "--margin",
        type=parse_gate_margin,
        metavar="M",
        help="act as a gate: pass only if the confidence interval shows that B is at most M "
        "worse than A, in the metric's units, such as 0.02",
    )
    _add_json_option(parser)


def _add_worker_options(parser: ArgumentParser) -> None:
    _add_redis_option(parser)
    _add_repeatable_option(
        parser, "--only", "MODEL", "serve only this model id, provider or pattern such as 'local/*'"
    )
    parser.add_argument(
        "--max-rps", type=parse_rate, metavar="N", help="maximum calls per second of this worker"
    )


def _add_status_options(parser: ArgumentParser) -> None:
    _add_redis_option(parser)
    _add_json_option(parser)


def _add_cache_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        default="show",
        choices=["show", "export", "import", "prune"],
        help="default: show",
    )
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="file to export to or import from: .jsonl[.gz]"
    )
    _add_repeatable_option(
        parser, "--model", "ID", "only answers from this model id or pattern such as 'openai/*'"
    )
    parser.add_argument("--run", metavar="DIR", help="only answers that this run used")
    parser.add_argument(
        "--older-than",
        type=parse_seconds,
        metavar="TIME",
        help="only answers older than this, such as 90d",
    )
    parser.add_argument(
        "--yes", action="store_true", help="confirm prune, which otherwise only counts the answers"
    )
    _add_redis_option(parser)


def _add_grid_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="experiment file")
    _add_repeatable_option(
        parser, "--model", "ID", "use this provider/name instead of the file's chat models"
    )
    parser.add_argument(
        "--limit", type=parse_count, metavar="N", help="use a sample of N items per dataset"
    )
    _add_repeatable_option(
        parser,
        "--only",
        "AXIS=VALUE",
        "restrict the grid to this axis value, such as shots=0",
        type=parse_axis_value,
    )
    parser.add_argument(
        "--fresh", metavar="TAG", help="send all calls again, and store the answers under TAG"
    )
    _add_input_options(parser)


def _add_input_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="DIR", help="directory of the data files that have a `local` name"
    )
    _add_repeatable_option(
        parser, "--plugin", "FILE.py", "load parser and metric functions from this Python file"
    )


def _add_batch_option(parser: ArgumentParser) -> None:
    parser.add_argument("--batch", action="store_true", help="use the batch API, at half price")


def _add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_redis_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--redis",
        metavar="URL",
        default=os.environ.get("EVALFLEET_REDIS_URL"),
        help="the fleet's Redis server (default: EVALFLEET_REDIS_URL, or no fleet)",
    )


def _add_repeatable_option(
    parser: ArgumentParser, flag: str, metavar: str, help_text: str, **settings: Any
) -> None:
    help_text += "; may be repeated"
    parser.add_argument(
        flag, action="append", default=[], metavar=metavar, help=help_text, **settings
    )
