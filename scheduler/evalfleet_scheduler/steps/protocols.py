"""The interface of a step kind. `registry.STEP_KINDS` lists the implementations."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Protocol

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.steps.graph import StepFunction
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.step import Step

if TYPE_CHECKING:
    from evalfleet_scheduler.steps.compile_context import CompileContext


class StepKind(Protocol):
    """How steps of one kind are analyzed and compiled. Subclass it to inherit the defaults.

    `when`, `otherwise`, `use` and `variants` are handled for every kind by the compiler.
    """

    # True if evaluation can fail depending on the value of an input, even where no template
    # inspects it. Errors that placeholder responses cause in a dry run are then ignored.
    inspects_inputs: bool = False

    @abstractmethod
    def list_templates(self, step: Step) -> list[str]:
        """Return the step's templates. The steps that they name become its inputs."""

    @abstractmethod
    def compile_step(self, step: Step, context: CompileContext) -> StepFunction:
        """Return the function that computes the step's output for an item."""

    def validate_step(self, step: Step, config_path: ConfigPath, experiment: Experiment) -> None:
        """Raise `ExperimentError` if the step conflicts with the rest of the experiment."""
        return

    def uses_cell_model(self, step: Step) -> bool:
        """Return whether the step sends requests to the model on the cell's `model` axis."""
        return False

    def get_forwarded_step(self, step: Step) -> str | None:
        """Return the name of the step whose output this one passes on unchanged, if any."""
        return None
