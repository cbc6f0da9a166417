"""The configuration of a dataset: its files, their format, and the roles of their columns."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    WithJsonSchema,
    model_validator,
)

from evalfleet_schemas.config.base import (
    ConfigModel,
    JsonSchemaAlternatives,
    NonEmptyText,
    OneOrMany,
    RegexPattern,
)
from evalfleet_schemas.config.prompt import Prompt
from evalfleet_schemas.config.task import Task

_FRAME_TYPES = {("polars", "DataFrame"), ("pandas", "DataFrame"), ("datasets", "Dataset")}


def _validate_frame(value: Any) -> Any:
    """Check the type by name, so that none of the libraries is imported."""
    types = {(base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__}
    if ("datasets", "DatasetDict") in types:
        raise ValueError(f"select one split of the DatasetDict: {', '.join(map(str, value))}")
    if types.isdisjoint(_FRAME_TYPES):
        raise ValueError(
            "should be a path, a URL, a Polars or pandas DataFrame, or a Hugging Face Dataset"
        )
    return value


Frame = Annotated[
    Any,
    PlainValidator(_validate_frame),
    PlainSerializer(lambda frame: f"a frame of {len(frame)} rows"),
    WithJsonSchema({"not": {}}),
]


class File(ConfigModel):
    """A data file, or a pattern of files."""

    path: NonEmptyText = Field(
        description="A path, a pattern such as {subject}.csv, a URL or hf://…"
    )
    local: NonEmptyText | None = Field(
        None, description="Its path in the directory that --data names."
    )
    sha256: str | None = Field(None, pattern="^[0-9a-fA-F]{64}$")
    label: NonEmptyText | None = Field(
        None, description="The gold value of every item in the file."
    )
    frame: Frame | None = Field(None, description="From Python only.")


def _normalize_files(value: Any) -> Any:
    """Convert one file, a list of files, or a mapping from labels to files, to a list."""
    if type(value).__name__ == "DatasetDict":  # its keys are splits, not labels
        _validate_frame(value)
    if isinstance(value, dict) and value.keys().isdisjoint(File.model_fields.keys() - {"label"}):
        return [{"label": label} | _normalize_file(file) for label, file in value.items()]
    return [_normalize_file(file) for file in (value if isinstance(value, list) else [value])]


def _normalize_file(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return {"path": os.fspath(value)}
    if isinstance(value, dict | File):
        return value
    return {"path": "frame", "frame": _validate_frame(value)}


FileList = Annotated[
    list[Annotated[File, JsonSchemaAlternatives({"type": "string"})]],
    Field(min_length=1),
    BeforeValidator(_normalize_files),
    JsonSchemaAlternatives({"type": ["string", "object"]}),
]
Fraction01 = Annotated[float, Field(gt=0, lt=1)]


class FileFormat(ConfigModel):
    """Options for parsing a file into a table."""

    columns: OneOrMany[NonEmptyText] | None = Field(
        None, description="Column names, for a file with no header."
    )
    encoding: NonEmptyText = "utf-8"
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    sheet: NonEmptyText | None = Field(None, description="The name of a workbook's sheet.")
    records: NonEmptyText | None = Field(
        None, description="The key under which JSON has its records."
    )


class Dataset(FileFormat):
    """Labelled items, and optionally a pool of examples."""

    test: FileList = Field(description="A file, several, or one for each label.")
    train: FileList | None = Field(None, description="The pool of examples.")
    split: Fraction01 | None = Field(
        None, description="The fraction of items to test on; the rest is the pool."
    )
    holdout: Fraction01 | None = Field(
        None, description="The fraction of items reserved for `run --holdout`."
    )
    seed: NonNegativeInt = Field(1, lt=2**63, description="The seed of `split` and `holdout`.")
    parts: OneOrMany[NonEmptyText] | None = Field(
        None, description="The values of a pattern's {name}."
    )
    input: NonEmptyText = Field(description="The input column; a.b selects a nested value.")
    gold: OneOrMany[NonEmptyText] | None = Field(None, description="The column of correct answers.")
    join: bool = Field(False, description="A gold list is one answer's parts, not alternatives.")
    separator: NonEmptyText | None = Field(
        None, description="Splits a text gold value into a list."
    )
    empty_gold: Literal["skip", "keep"] | None = Field(
        None, description="Skip rows without a gold value, or keep them with no answer as correct."
    )
    extract: RegexPattern | None = Field(None, description="A regex that extracts the gold value.")
    map: dict[str, str] = Field({}, description="Maps raw gold values to labels, or to empty.")
    options: OneOrMany[NonEmptyText] | None = Field(
        None, description="Columns, or one column of lists."
    )
    gold_is: Literal["letter", "text", "index", "number"] | None = Field(
        None, description="How gold names an option: index counts from 0, number from 1."
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark of gold numbers.")
    cluster: NonEmptyText | None = Field(
        None, description="Items with equal values in this column are not independent."
    )
    by: NonEmptyText | None = Field(
        None, description="Also give the scores for each value of this column."
    )
    train_sizes: OneOrMany[PositiveInt] | None = Field(
        None, description="Training set sizes for baselines."
    )
    task: Task | None = None
    prompts: dict[NonEmptyText, Prompt] | None = Field(None, min_length=1)

    @property
    def gold_columns(self) -> list[str]:
        return self.gold or []

    def resolve_local_files(self, directory: Path) -> Self:
        """Return a copy in which each file with a `local` path is read from `directory`."""

        def resolve_file(file: File) -> File:
            if not file.local:
                return file
            return file.model_copy(update={"path": str(directory / file.local)})

        test = [resolve_file(file) for file in self.test]
        train = [resolve_file(file) for file in self.train] if self.train else None
        return self.model_copy(update={"test": test, "train": train})

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.split and self.train:
            raise ValueError("give either `train` or `split`")
        if self.input in self.gold_columns:
            raise ValueError("the input cannot be the gold column")
        return self
