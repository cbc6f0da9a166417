"""Renders one sample of each prompt, for `evalfleet plan`."""

from collections.abc import Sequence
from dataclasses import dataclass

from evalfleet_scheduler.grid.grid import SingleRequestPlan
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_scheduler.steps.graph import Node
from evalfleet_schemas.messages import TextMessage, format_messages


@dataclass(frozen=True)
class PromptSample:
    """A rendered prompt. The field names are keys of `plan --json`."""

    dataset: str
    prompt: str  # the name of a prompt or of a step
    shots: int
    messages: Sequence[TextMessage]


def collect_prompt_samples(request_generator: GridRequestGenerator) -> list[PromptSample]:
    """Return a sample of each dataset's prompts and chat steps, after a dry run.

    A prompt is rendered with its smallest non-zero shot count, to show the examples' format.
    """
    samples: dict[object, PromptSample] = {}
    trials = sorted(
        request_generator.grid.trials, key=lambda trial: (trial.cell.shots == 0, trial.cell.shots)
    )
    for trial in trials:
        cell = trial.cell
        sample_id = cell.dataset, cell.prompt
        plan = trial.test_plan
        if isinstance(plan, SingleRequestPlan) and cell.prompt and sample_id not in samples:
            messages = format_messages(plan.render_messages(0))
            samples[sample_id] = PromptSample(cell.dataset, cell.prompt, cell.shots, messages)
    return [*samples.values(), *_collect_step_samples(request_generator)]


def _collect_step_samples(request_generator: GridRequestGenerator) -> list[PromptSample]:
    """Return a sample of each chat step, in the order of the steps' first requests."""
    keys_by_step: dict[tuple[str, str], dict[int, str]] = {}  # by dataset and step, then by shots
    for key, (binding_name, node, _) in request_generator.step_executor.submitted_requests.items():
        has_prompt = request_generator.bindings[binding_name].kind in ("chat", "likelihood")
        if has_prompt and isinstance(node, Node) and node.title:
            dataset_name, step_name, shots = node.title
            keys_by_step.setdefault((dataset_name, step_name), {}).setdefault(shots, key)
    samples = []
    for (dataset_name, step_name), keys_by_shots in keys_by_step.items():
        shots = min(keys_by_shots.keys() - {0}, default=0)
        messages = format_messages(request_generator.get_messages(keys_by_shots[shots]))
        samples.append(PromptSample(dataset_name, step_name, shots, messages))
    return samples
