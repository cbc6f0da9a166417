"""A handler per command. Imports are lazy, so that a worker, for example, never loads Polars."""

import asyncio
import json
import signal
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from evalfleet.cli.exit_codes import (
    EXIT_BAD_INPUT,
    EXIT_COMPLETE,
    EXIT_GATE_FAILED,
    EXIT_INCOMPLETE,
    EXIT_INCONCLUSIVE,
)
from evalfleet.cli.log_config import get_logger, set_log_format
from evalfleet.cli.signals import install_signal_handlers
from evalfleet.cli.terminal import escape_control_characters, print_text
from evalfleet.execution.event_loop import check_open_file_limit, create_event_loop
from evalfleet_schemas.errors import EvalfleetError, InputError, unwrap_exception_group
from evalfleet_store.factory import open_cache_admins, open_store
lazy from evalfleet.cli import cache
lazy from evalfleet.cli.init.command import create_experiment_file
lazy from evalfleet.cli.init.inference_types import InferenceOptions
lazy from evalfleet.cli.output import format_comparisons, format_json, format_plan, format_result
lazy from evalfleet.cli.plugin_loader import load_plugins
lazy from evalfleet.cli.progress import ProgressReporter
lazy from evalfleet.cli.status import format_status, get_status
lazy from evalfleet.execution.options import ExecutionOptions
lazy from evalfleet.execution.planner import plan_experiment
lazy from evalfleet.execution.runner import ExperimentRunner
lazy from evalfleet_backends.http.credentials import ProviderSettings
lazy from evalfleet_collector import comparison
lazy from evalfleet_collector.report.html import render_html_report
lazy from evalfleet_collector.report.summary import summarize_result
lazy from evalfleet_collector.report.text_formats import render_json, render_latex, render_markdown
lazy from evalfleet_collector.results.export import export_predictions
lazy from evalfleet_collector.results.output_directory import (
    escape_spreadsheet_formulas,
    load_saved_prompts,
    make_file_writer,
    write_files_atomically,
)
lazy from evalfleet_collector.results.result import Result, load
lazy from evalfleet_scheduler.config.compiler import (
    CompiledExperiment,
    GridOptions,
    compile_experiment,
)
lazy from evalfleet_schemas.config.dataset import FileFormat
lazy from evalfleet_schemas.config.experiment import Experiment
lazy from evalfleet_worker.worker import Worker


def execute_command(arguments: Namespace) -> int:
    """Run the parsed command and return its exit status. An EvalfleetError is printed."""
    set_log_format(arguments.log_format)
    try:
        with asyncio.Runner(loop_factory=create_event_loop) as runner:
            return runner.run(_dispatch_command(arguments))
    except Exception as exception:
        error = unwrap_exception_group(exception)
        if not isinstance(error, EvalfleetError):
            raise
        if arguments.log_format == "json":
            get_logger().error(str(error))
        else:
            print_text(f"error: {error}", to_stderr=True)
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_INCOMPLETE


async def _dispatch_command(arguments: Namespace) -> int:
    # asyncio's own handler would make Ctrl-C wait for a long read or download to end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    handlers = {
        "init": _handle_init,
        "run": _handle_run,
        "plan": _handle_plan,
        "score": _handle_score,
        "export": _handle_export,
        "report": _handle_report,
        "compare": _handle_compare,
        "worker": _handle_worker,
        "status": _handle_status,
        "cache": _handle_cache,
        "schema": _handle_schema,
    }
    return await handlers[arguments.command](arguments)


async def _handle_init(arguments: Namespace) -> int:
    file_format = FileFormat(
        columns=arguments.columns or None,
        encoding=arguments.encoding or "utf-8",
        sheet=arguments.sheet or None,
        records=arguments.records or None,
    )
    given = InferenceOptions(
        input_columns=list(dict.fromkeys(filter(None, arguments.input))),
        gold_column=arguments.gold,
        option_columns=arguments.options,
        gold_is=arguments.gold_is,
        task_type=arguments.task,
        labels_path=arguments.labels,
    )
    summary_lines = create_experiment_file(
        arguments.file,
        file_format,
        Path(arguments.out or "experiment.yaml"),
        model_id=arguments.model,
        given=given,
    )
    _print_lines(summary_lines)
    return EXIT_COMPLETE


async def _handle_run(arguments: Namespace) -> int:
    check_open_file_limit()
    return await _run_and_print_results(_compile_from_arguments(arguments), arguments)


async def _handle_score(arguments: Namespace) -> int:
    grid_options = GridOptions.for_scoring(
        arguments.predictions,
        arguments.dataset,
        arguments.id,
        arguments.column,
        arguments.data,
        finish_column=arguments.finish_column,
    )
    compiled = compile_experiment(arguments.file, grid_options, load_plugins(arguments.plugin))
    return await _run_and_print_results(compiled, arguments)


async def _run_and_print_results(compiled: CompiledExperiment, arguments: Namespace) -> int:
    for note in compiled.notes:
        get_logger().warning(note)
    runner = ExperimentRunner(compiled, ExecutionOptions.from_user_options(vars(arguments)))
    install_signal_handlers(runner.control.stop, runner.control.abort)
    is_interactive = sys.stderr.isatty() and arguments.log_format == "text"
    with closing(ProgressReporter(is_interactive)) as progress_reporter:
        results = await runner.execute(progress_reporter)
    for result in results:
        if arguments.log_format == "json":
            get_logger().info("finished", complete=result.complete, **result.manifest["calls"])
        _print_lines(format_result(result))
    return EXIT_COMPLETE if results[-1].concluded else EXIT_INCOMPLETE


async def _handle_plan(arguments: Namespace) -> int:
    compiled = _compile_from_arguments(arguments)
    plan = await plan_experiment(compiled, arguments.redis, arguments.batch)
    _print_lines([format_json(plan)] if arguments.json else format_plan(plan))
    return EXIT_COMPLETE


async def _handle_export(arguments: Namespace) -> int:
    run_directory, axes = arguments.run
    json_lines, cell_label = export_predictions(load(run_directory), axes, dict(arguments.fields))
    if arguments.out:
        _write_text_file(arguments.out, json_lines)
        print_text(f"Wrote {cell_label} to {arguments.out}")
    else:
        print_text(f"Exported {cell_label}", to_stderr=True)
        print_text(json_lines.rstrip("\n"))
    return EXIT_COMPLETE


async def _handle_report(arguments: Namespace) -> int:
    result = load(arguments.run)
    if arguments.format == "html":
        path = arguments.out or result.folder / "report.html"
        html = render_html_report(result, load_saved_prompts(result.folder), arguments.by)
        _write_text_file(path, html)
        print_text(f"Wrote {path}")
    elif arguments.out:
        _write_text_file(arguments.out, _render_text_report(result, arguments.format) + "\n")
        print_text(f"Wrote {arguments.out}")
    else:
        print_text(_render_text_report(result, arguments.format))
    return EXIT_COMPLETE


def _render_text_report(result: Result, format_name: str) -> str:
    if format_name == "csv":
        csv_text = escape_spreadsheet_formulas(result.scores).write_csv()
        return escape_control_characters(csv_text.rstrip("\n"))
    renderers = {
        "markdown": render_markdown,
        "md": render_markdown,
        "latex": render_latex,
        "json": render_json,
    }
    return renderers[format_name](summarize_result(result))


async def _handle_compare(arguments: Namespace) -> int:
    baseline, candidate = (
        comparison.select_cells(load(run_directory), axes)
        for run_directory, axes in (arguments.baseline, arguments.candidate)
    )
    cell_pairs = comparison.match_cells(baseline, candidate)
    comparisons = comparison.compare_cells(cell_pairs, arguments.metric, arguments.margin)
    verdict = comparison.combine_verdicts(comparisons)
    if arguments.json:
        print_text(format_json({"verdict": verdict, "pairs": comparisons}))
    else:
        _print_lines(format_comparisons(comparisons, arguments.margin))
    if verdict == "fail":
        return EXIT_GATE_FAILED
    return EXIT_INCONCLUSIVE if verdict == "inconclusive" else EXIT_COMPLETE


async def _handle_worker(arguments: Namespace) -> int:
    if not arguments.redis:
        raise InputError("a worker requires --redis URL or EVALFLEET_REDIS_URL")
    check_open_file_limit()
    async with open_store(arguments.redis) as store:
        worker = Worker(
            store,
            ProviderSettings.load(),
            get_logger(),
            model_patterns=arguments.only,
            max_rps=arguments.max_rps,
        )
        worker_task = asyncio.create_task(worker.run())
        install_signal_handlers(worker.stop, worker_task.cancel)
        get_logger().info("joined the fleet", worker=worker.id)
        await asyncio.wait([worker_task])
    if worker_task.cancelled():
        return EXIT_INCOMPLETE
    worker_task.result()  # raises the worker's exception, if any
    return EXIT_COMPLETE


async def _handle_status(arguments: Namespace) -> int:
    async with open_store(arguments.redis) as store:
        status = await get_status(store)
    _print_lines([json.dumps(status, indent=2)] if arguments.json else format_status(status))
    return EXIT_COMPLETE


async def _handle_cache(arguments: Namespace) -> int:
    action = arguments.action
    run_directory = Path(arguments.run) if arguments.run else None
    cache_filter = cache.CacheFilter(tuple(arguments.model), run_directory, arguments.older_than)
    needs_file = action in ("export", "import")
    if needs_file and not arguments.file:
        raise InputError(f"cache {action} requires a FILE argument")
    if arguments.file and not needs_file:
        raise InputError(f"cache {action} takes no FILE argument")
    if action == "import" and not cache_filter.is_empty:
        raise InputError(
            "cache import reads the whole file; pass --model, --run or --older-than to cache export"
        )
    async with open_cache_admins(arguments.redis) as cache_admins:
        cache_admin = cache_admins[0]
        if action == "show":
            print_text(cache.summarize_cache(cache_admin, cache_filter))
        elif action == "export":
            print_text(cache.export_cache(cache_admin, cache_filter, Path(arguments.file)))
        elif action == "import":
            print_text(cache.import_cache(cache_admin, Path(arguments.file)))
        else:
            print_text(cache.prune_cache(cache_admins, cache_filter, arguments.yes))
    return EXIT_COMPLETE


async def _handle_schema(arguments: Namespace) -> int:
    print_text(json.dumps(Experiment.build_file_schema(), indent=1))
    return EXIT_COMPLETE


def _compile_from_arguments(arguments: Namespace) -> CompiledExperiment:
    values_by_axis: dict[str, list[str]] = {}
    for axis, value in arguments.only:
        values_by_axis.setdefault(axis, []).append(value)
    grid_options = GridOptions(
        arguments.model, arguments.limit, values_by_axis, arguments.fresh, arguments.data
    )
    return compile_experiment(arguments.file, grid_options, load_plugins(arguments.plugin))


def _print_lines(lines: Iterable[str]) -> None:
    print_text("\n".join(lines))


def _write_text_file(path: str | Path, content: str | bytes) -> None:
    write_files_atomically({Path(path): make_file_writer(content)})
