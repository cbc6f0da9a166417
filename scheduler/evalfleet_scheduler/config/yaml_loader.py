"""Loads and validates the experiment file, recording each key's line for error messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from evalfleet_scheduler.datasets.files import read_file_text
from evalfleet_schemas.config.base import UnknownKeyError
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.errors import ExperimentError, InputError

MAX_FILE_BYTES = 5 * 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 40
_MAX_EXTENDS_DEPTH = 4

type ConfigPath = tuple[str | int, ...]
_TEXT_ONLY_KEYS = {"labels", "positive", "map", "type"}  # under these, `null` is a string
_JSON_TYPED_KEYS = {("task", "schema"), ("model", "params"), ("extractor", "params")}
_NULLS = ("null", "Null", "NULL", "~")
# An escape that is probably a LaTeX command, a regular expression or a Windows path. The first
# alternative consumes escaped backslashes.
_UNINTENDED_ESCAPE = re.compile(
    r"""\\\\ | (
        \\b\w* | \\[aefrvNLP][A-Za-z]+ | \\text\w*
        | \\(times|theta|tau|tanh?|tfrac|tilde|triangle|neq|nabla|notin|newline)(?![A-Za-z])
    )""",
    re.VERBOSE,
)
_BACKSLASH_HINT = "to keep a backslash, double it, or use single quotes or a | block"


class YamlLoader:
    """Parses one YAML file without YAML's implicit typing, so that `no` and `007` stay text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._locations: dict[ConfigPath, str] = {}  # file:line
        self._value_count = 0
        self._text = ""

    def load_experiment(self) -> Experiment:
        content = self._resolve_extends(depth=0)
        with self.attach_source_line():
            return validate_experiment(content)

    def _resolve_extends(self, depth: int) -> dict[str, Any]:
        """Return the file's content, merged over that of the file that it `extends`."""
        content = self.parse_file()
        if not isinstance(content, dict):
            raise InputError(f"{self.path}: expected keys such as `name`, `datasets` and `models`")
        if (name := content.pop("extends", None)) is None:
            return content
        if not isinstance(name, str) or Path(name).name != name or depth > _MAX_EXTENDS_DEPTH:
            message = "must name a file in the same directory that does not extend this one"
            raise InputError(f"{self._locations['extends',]}: extends: {message}")
        base = YamlLoader(self.path.with_name(name))
        merged = _merge_mappings(base._resolve_extends(depth + 1), content)
        self._locations = base._locations | self._locations
        return merged

    def parse_file(self) -> Any:
        self._text = read_file_text(self.path, max_bytes=MAX_FILE_BYTES)
        try:
            root = yaml.compose(self._text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            line_number = error.problem_mark.line + 1 if error.problem_mark else 1
            message = ", ".join(filter(None, (error.context, error.problem)))
            if "escape" in message:
                message += f"; {_BACKSLASH_HINT}"
            raise InputError(f"{self.path}:{line_number}: not valid YAML: {message}") from None
        except (yaml.YAMLError, RecursionError) as error:
            message = "nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise InputError(f"{self.path}: not valid YAML: {message}") from None
        with self.attach_source_line():
            return self._convert_node(root, ()) if root else None

    @contextmanager
    def attach_source_line(self) -> Iterator[None]:
        """Convert an ExperimentError in the block to an InputError that starts with file:line."""
        try:
            yield
        except ExperimentError as error:
            config_path = error.config_path
            while config_path and config_path not in self._locations:
                config_path = config_path[:-1]
            raise InputError(f"{self._locations.get(config_path, self.path)}: {error}") from None

    def _convert_node(self, node: yaml.Node, config_path: ConfigPath) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUES or len(config_path) > MAX_DEPTH:
            message = f"over {MAX_VALUES:,} values or {MAX_DEPTH} levels, counting aliases"
            raise ExperimentError(config_path[:2], message)
        self._locations.setdefault(config_path, f"{self.path}:{node.start_mark.line + 1}")
        if isinstance(node, yaml.ScalarNode):
            if node.style == '"':
                _check_escapes(self._text[node.start_mark.index : node.end_mark.index], config_path)
            return node.value if node.style else _parse_plain_scalar(node.value, config_path)
        if isinstance(node, yaml.SequenceNode):
            return [
                self._convert_node(child, (*config_path, index))
                for index, child in enumerate(node.value)
            ]
        return self._convert_mapping(node, config_path)

    def _convert_mapping(self, node: yaml.Node, config_path: ConfigPath) -> dict[str, Any]:
        """Convert a mapping node. Its explicit keys override those merged in with `<<`."""
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ExperimentError(config_path, "text that starts with { needs quotes around it")
            if key.value == "<<":
                bases = child.value if isinstance(child, yaml.SequenceNode) else [child]
                for base in bases:
                    if not isinstance(base, yaml.MappingNode) or base is node:
                        raise ExperimentError(config_path, "<< takes another mapping")
                    merged = self._convert_node(base, config_path) | merged
                continue
            self._locations[*config_path, key.value] = f"{self.path}:{key.start_mark.line + 1}"
            if key.value in explicit:
                raise ExperimentError((*config_path, key.value), "this key is given twice")
            explicit[key.value] = self._convert_node(child, (*config_path, key.value))
        return merged | explicit


def _check_escapes(source: str, config_path: ConfigPath) -> None:
    """Reject a double-quoted scalar in which a backslash starts a control character by mistake."""
    for match in _UNINTENDED_ESCAPE.finditer(source):
        if text := match[1]:
            character = yaml.safe_load(f'"{text[:2]}"')
            raise ExperimentError(
                config_path,
                f"in double quotes, the {text[:2]} of {text:.40} is the control character "
                f"U+{ord(character):04X}; {_BACKSLASH_HINT}",
            )


def _merge_mappings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge recursively. A `null` override removes a key, and a non-mapping replaces its value."""
    merged = dict(base)
    for key, override in overrides.items():
        if override in (None, *_NULLS) and key in merged:  # under _TEXT_ONLY_KEYS, null is text
            del merged[key]
        elif isinstance(override, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merge_mappings(merged[key], override)
        else:
            merged[key] = override
    return merged


def _parse_plain_scalar(text: str, config_path: ConfigPath) -> Any:
    """Convert an unquoted scalar. It stays text (`no`, `007`) until its field converts it.

    Model parameters and JSON Schemas have no typed fields, so their scalars are typed as in JSON.
    """
    keys = config_path[2:] if config_path[:1] == ("steps",) else config_path  # skip a step's name
    if not text or (text in _NULLS and _TEXT_ONLY_KEYS.isdisjoint(keys)):
        return None
    is_param = config_path[:1] == ("models",) and config_path[2:3] in (("params",), ("vary",))
    if not is_param and _JSON_TYPED_KEYS.isdisjoint(pairwise(config_path)):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,30})", text):
        return int(text)
    is_float = re.fullmatch(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?", text)
    return float(text) if is_float else text


def validate_experiment(content: object) -> Experiment:
    """Return the experiment, or raise an ExperimentError for the first invalid key."""
    try:
        return Experiment.model_validate(content)
    except ValidationError as error:
        raise _convert_validation_error(error) from None


def _convert_validation_error(validation_error: ValidationError) -> ExperimentError:
    # A union reports one error per member. The deepest is for the member that the user intended.
    errors = validation_error.errors()
    candidates = [error for error in errors if error["loc"][:2] == errors[0]["loc"][:2]]
    error = max(candidates, key=lambda error: (error["type"] != "string_type", len(error["loc"])))
    config_path = tuple(segment for segment in error["loc"] if not _is_type_name(segment))
    exception = error.get("ctx", {}).get("error")
    if isinstance(exception, UnknownKeyError):
        config_path = (*config_path, exception.key)
    message = str(exception or error["msg"].replace("Input should", "should"))
    if error["type"] == "missing":
        message = "this key is missing"
    elif not exception and isinstance(error["input"], str | None):
        message += f", not {error['input']!r:.80}" if error["input"] else ", and is empty"
    return ExperimentError(config_path, message)


def _is_type_name(segment: str | int) -> bool:
    """Return whether Pydantic added `segment` to an error's location to name a union member."""
    return isinstance(segment, str) and bool(
        re.search(r"\[.*\]$|^constrained-|^(ChatPrompt|str)$", segment)
    )
