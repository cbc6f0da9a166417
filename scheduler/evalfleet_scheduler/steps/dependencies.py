"""Finds which steps each step reads, and so which axes an item's answer depends on."""

from collections.abc import Iterator, Mapping, Sequence

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.prompts.renderer import attach_config_path
from evalfleet_scheduler.steps.compile_context import AxisAssignment
from evalfleet_scheduler.steps.registry import get_step_kind
from evalfleet_scheduler.steps.template_analysis import parse_template, wrap_expression
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.step import ANSWER_STEP, REPLY_STEP, SelectionConfig, Step
from evalfleet_schemas.errors import ExperimentError, format_suggestion

MAX_STEP_DEPTH = 30
_MAX_REPORTED_CHAIN_LENGTH = 6
_REPLY_AXES = ("model", "prompt", "shots", "examples")


class _VariantUnresolved(Exception):
    """The assignment selects no variant of the step `step_name`."""

    def __init__(self, step_name: str) -> None:
        self.step_name = step_name


class StepDependencies:
    """The dependency graph of one dataset's steps, which is validated as it is traversed."""

    def __init__(self, experiment: Experiment, dataset_name: str) -> None:
        self.experiment = experiment
        self.dataset_name = dataset_name
        self.answer_step = ANSWER_STEP if ANSWER_STEP in experiment.steps else REPLY_STEP
        metric_names = experiment.get_task(dataset_name).metric_names
        self.judge_names = [name for name in experiment.judge_names if name in metric_names]
        self.answer_producing_steps = self._find_answer_producing_steps()
        # The next two sets grow as `find_axes` visits steps.
        self.reachable_steps: set[str] = set()
        # Steps whose errors do not depend on the values of their inputs.
        self.dry_run_safe_paths: set[ConfigPath] = set()
        self._axes_cache: dict[object, frozenset[str]] = {}
        self._step_stack: list[str] = []

    def iter_assignments(
        self, assignment: AxisAssignment
    ) -> Iterator[tuple[AxisAssignment, frozenset[str]]]:
        """Extend `assignment` with each combination of the variants that the scores depend on.

        Each is yielded with the names of all the axes that the scores then depend on.
        """
        root_steps = self.answer_step, *self.judge_names
        try:
            axes = frozenset().union(*(self.find_axes(name, assignment) for name in root_steps))
        except _VariantUnresolved as unresolved:
            for variant in self.experiment.steps[unresolved.step_name].variants or ():
                yield from self.iter_assignments({**assignment, unresolved.step_name: variant})
        else:
            yield assignment, axes

    def build_grouping_step(self, name: str, selection: SelectionConfig) -> tuple[ConfigPath, Step]:
        """Return the step that computes an item's group, which must not depend on any axis."""
        config_path = ("select", name, "by")
        step = Step(text=wrap_expression(selection.by or "''"))
        try:
            axes = self._find_step_axes(config_path, step, dict.fromkeys(_REPLY_AXES, ""))
        except _VariantUnresolved as unresolved:
            axes = frozenset([unresolved.step_name])
        if axes:
            raise ExperimentError(
                config_path,
                f"an item's group must be the same in every cell, but it differs by {min(axes)}; "
                "read a step that pins that axis with `use`",
            )
        return config_path, step

    def resolve_variant(self, name: str, assignment: AxisAssignment) -> tuple[ConfigPath, Step]:
        """Return the variant of a step that `assignment` selects, with its config path.

        The variants of the step `reply` are the experiment's `prompts`.
        """
        if name == REPLY_STEP:
            config_path: ConfigPath = ("prompts", assignment["prompt"])
            if self.experiment.datasets[self.dataset_name].prompts:
                config_path = ("datasets", self.dataset_name, *config_path)
            prompts = self.experiment.get_prompts(self.dataset_name)
            # `build_grouping_step` selects no prompt, and only needs the step's axes.
            return config_path, Step(prompt=prompts.get(assignment["prompt"], "-"))
        step = self.experiment.steps[name]
        if not step.variants:
            return ("steps", name), step
        if name not in assignment:
            raise _VariantUnresolved(name)
        return ("steps", name, "variants", assignment[name]), step.variants[assignment[name]]

    def find_axes(self, name: str, assignment: AxisAssignment) -> frozenset[str]:
        """Return the axes that the output of the step `name` depends on under `assignment`."""
        cache_key = name, *assignment.items()
        if cache_key in self._axes_cache:
            return self._axes_cache[cache_key]
        if name in self._step_stack or len(self._step_stack) > MAX_STEP_DEPTH:
            chain = " reads ".join([*self._step_stack, name][-_MAX_REPORTED_CHAIN_LENGTH:])
            raise ExperimentError(
                ("steps", name),
                f"steps may not form a cycle, or a chain over {MAX_STEP_DEPTH} deep: {chain}",
            )
        self._step_stack.append(name)
        try:
            axes = self._find_step_axes(*self.resolve_variant(name, assignment), assignment)
        finally:
            self._step_stack.pop()
        if name == REPLY_STEP:
            axes = axes.union(_REPLY_AXES)
        elif self.experiment.steps[name].variants:
            axes |= {name}
        self.reachable_steps.add(name)
        self._axes_cache[cache_key] = axes
        return axes

    def list_input_steps(self, config_path: ConfigPath, step: Step) -> list[str]:
        """Return the steps that the templates of `step` name, not counting those of its cases."""
        kind = get_step_kind(step)
        sources = kind.list_templates(step)
        if step.otherwise:
            sources.append(step.otherwise)
        if step.when:
            sources.append(wrap_expression(step.when))
        with attach_config_path(config_path):
            templates = [parse_template(source) for source in sources]
        variables = {name for template in templates for name in template.variables}
        input_names = sorted({name for template in templates for name in template.steps})

        if "gold" in variables and not step.is_judge:
            raise ExperimentError(
                config_path, "only a judge may read `gold`, which gives the answer away"
            )
        if step.is_judge and not input_names:
            raise ExperimentError(config_path, "a judge must be shown {{ steps.answer }}")
        if "examples" in variables and config_path[0] == "steps":
            raise ExperimentError(config_path, "only the experiment's `prompts` have `examples`")
        for name in input_names:
            self._validate_input(config_path, step, name)
        if not (kind.inspects_inputs or any(template.inspects_steps for template in templates)):
            self.dry_run_safe_paths.add(config_path)
        return input_names

    def _find_answer_producing_steps(self) -> set[str]:
        """Return the answer step, and the steps whose output it may forward unchanged."""
        names = {self.answer_step}
        unvisited = [self.answer_step]
        while unvisited:
            step = self.experiment.steps.get(unvisited.pop())
            for nested_step in step.iter_nested_steps() if step else ():
                if nested_step.variants:
                    continue
                forwarded_name = get_step_kind(nested_step).get_forwarded_step(nested_step)
                if forwarded_name and forwarded_name not in names:
                    names.add(forwarded_name)
                    unvisited.append(forwarded_name)
        return names

    def _find_step_axes(
        self, config_path: ConfigPath, step: Step, assignment: AxisAssignment
    ) -> frozenset[str]:
        """Return the axes that the model, inputs and cases of `step` depend on, less its `use`."""
        self._validate_use(config_path, step.use)
        assignment = {**assignment, **step.use}
        kind = get_step_kind(step)
        axes: set[str] = set()
        if kind.uses_cell_model(step):
            if assignment["model"] is None:
                raise ExperimentError(
                    config_path, "`model` is required, because the experiment has no `models`"
                )
            axes.add("model")
        for name in self.list_input_steps(config_path, step):
            axes |= self.find_axes(self.answer_step if name == ANSWER_STEP else name, assignment)
        kind.validate_step(step, config_path, self.experiment)
        for case, case_step in (step.cases or {}).items():
            axes |= self._find_step_axes((*config_path, "cases", case), case_step, assignment)
        if unused_axes := step.use.keys() - axes:
            raise ExperimentError(
                (*config_path, "use"), f"nothing that this step reads varies by {min(unused_axes)}"
            )
        return frozenset(axes - step.use.keys())

    def _validate_input(self, config_path: ConfigPath, step: Step, input_name: str) -> None:
        valid_names = [*self.experiment.steps, REPLY_STEP]
        if step.is_judge:
            valid_names.append(ANSWER_STEP)
        if input_name not in valid_names:
            hint = format_suggestion(input_name, valid_names)
            raise ExperimentError(config_path, f"there is no step {input_name!r}; {hint}")
        if input_name in self.experiment.judge_names and not step.is_judge:
            raise ExperimentError(config_path, f"only a judge may read the judge {input_name!r}")
        if input_name == REPLY_STEP and not self.experiment.get_prompts(self.dataset_name):
            raise ExperimentError(config_path, "`steps.reply` needs the experiment's `prompts`")

    def _validate_use(self, config_path: ConfigPath, use: Mapping[str, str]) -> None:
        experiment = self.experiment
        values_by_axis: dict[str, Sequence[str]] = {
            name: list(step.variants) for name, step in experiment.steps.items() if step.variants
        }
        values_by_axis["model"] = [
            name
            for name, model in experiment.models.items()
            if not (model.vary or model.is_baseline)
        ]
        values_by_axis["prompt"] = list(experiment.get_prompts(self.dataset_name))
        for axis, value in use.items():
            if axis not in values_by_axis:
                message = f"{axis!r} is unknown; {format_suggestion(axis, values_by_axis)}"
            elif value not in values_by_axis[axis]:
                message = f"{value!r} is unknown; {format_suggestion(value, values_by_axis[axis])}"
            else:
                continue
            raise ExperimentError((*config_path, "use", axis), message)
