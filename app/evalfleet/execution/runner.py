"""Runs an experiment from start to finish.

A run is four functions:

1. `compile_experiment` validates the experiment, loads its data and builds the grid.
2. `execute_requests` sends the requests that have no stored response.
3. `score_responses` parses and scores the stored responses.
4. `write_results` writes the output directory.

The command line and the Python API call the first, and `run_experiment` calls the other three.
"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from evalfleet.execution.options import ExecutionOptions
from evalfleet.execution.request_execution import ProgressCallback, RunControl, execute_requests
from evalfleet.execution.scoring import score_responses
from evalfleet_collector.report.item_browser import MessageLookup
from evalfleet_collector.results.output_directory import write_output_directory
from evalfleet_collector.results.result import Result
from evalfleet_scheduler.config.compiler import CompiledExperiment
from evalfleet_scheduler.grid.cells import SELECTED_AXIS, Axes
from evalfleet_store.response_cache import ResponseCache
from evalfleet_tasks.scoring import IS_ANSWERED


async def run_experiment(
    compiled: CompiledExperiment,
    options: ExecutionOptions,
    control: RunControl,
    on_progress: ProgressCallback | None = None,
) -> Result:
    """Execute the missing requests, score all responses, and write the results."""
    directory = Path(options.output_directory or _get_default_output_directory(compiled))
    options = replace(options, output_directory=directory)
    with closing(ResponseCache()) as response_cache, compiled.attach_source_line():
        execution = await execute_requests(compiled, options, response_cache, control, on_progress)
        result = score_responses(compiled, execution, directory)
    write_results(result, execution.request_generator.get_messages)
    return result


def write_results(result: Result, get_messages: MessageLookup) -> None:
    """Write `result` to its directory, unless it has no answers and would replace earlier results.

    `get_messages` returns a request's messages by cache key, for the prompts in the report.
    """
    has_answers = result.answers.select(IS_ANSWERED.any()).item()
    if has_answers or not (result.folder / "manifest.json").exists():
        write_output_directory(result, get_messages)
    else:
        note = f"this run has no answers, so {result.folder} was not overwritten"
        result.manifest["notes"].append(note)


class ExperimentRunner:
    """Runs an experiment and then, if requested, its holdout. `control` interrupts either."""

    def __init__(self, compiled: CompiledExperiment, options: ExecutionOptions) -> None:
        self.compiled = compiled
        self.control = RunControl()
        self._options = options

    async def execute(self, on_progress: ProgressCallback | None = None) -> list[Result]:
        """Return the experiment's result, followed by the holdout's if that was run."""
        result = await run_experiment(self.compiled, self._options, self.control, on_progress)
        if not (self._options.run_holdout and result.concluded):
            return [result]
        holdout = self.compiled.compile_holdout(_select_holdout_cells(self.compiled, result))
        holdout_options = replace(
            self._options,
            output_directory=result.folder / "holdout",
            stop_early=False,
            early_stop_margin=None,
        )
        return [result, await run_experiment(holdout, holdout_options, self.control, on_progress)]


def _get_default_output_directory(compiled: CompiledExperiment) -> Path:
    name = compiled.experiment.name
    return Path("runs", f"{name}-scored" if compiled.options.predictions else name)


def _select_holdout_cells(compiled: CompiledExperiment, result: Result) -> list[Axes]:
    """Return the best cell of each dataset that has a holdout, skipping cells made by `select`."""
    winners: list[Axes] = []
    for dataset_name, ranking in result.standings.items():
        if compiled.experiment.datasets[dataset_name].holdout:
            ranked_axes = (ranked_cell.cells[0].axes for ranked_cell in ranking)
            winners.append(next(axes for axes in ranked_axes if not axes.get(SELECTED_AXIS)))
    return winners
