"""Readers of Parquet files and data frames, with the class names of Hugging Face datasets."""

import io
import json
from contextlib import suppress
from typing import Any

import polars as pl

from evalfleet_scheduler.datasets.formats.parquet_limits import check_decoded_size, check_footer
from evalfleet_scheduler.datasets.table import RowSource, Table, check_row_count
from evalfleet_schemas.errors import InputError

_PANDAS_INDEX_COLUMN = "__index_level_0__"


def read_parquet(content: bytes, name: str) -> Table:
    try:
        lazy_frame = pl.scan_parquet(io.BytesIO(content))
        check_row_count(lazy_frame.select(pl.len()).collect().item(), name)
        check_footer(content, name)
        frame = lazy_frame.collect()
        check_decoded_size(frame, name)
        metadata = pl.read_parquet_metadata(io.BytesIO(content))
    except (pl.exceptions.PolarsError, OSError) as error:
        raise InputError(f"{name}: not a readable Parquet file: {error}") from None
    table = convert_frame(frame, name)
    with suppress(LookupError, TypeError, ValueError, RecursionError):  # no usable metadata
        features = json.loads(metadata["huggingface"])["info"]["features"]
        table.class_names = _find_class_names(features)
    return table


def convert_frame(frame: Any, name: str) -> Table:
    """Convert a Polars or pandas DataFrame, or a Hugging Face Dataset."""
    check_row_count(len(frame), name)
    table = Table({}, [RowSource(name, range(1, len(frame) + 1), ", record ")])
    if isinstance(frame, pl.DataFrame):
        table.columns |= frame.fill_nan(None).to_dict(as_series=False)
    elif hasattr(type(frame), "features"):  # of the class: a pandas column is an attribute too
        table.columns |= frame.with_format(None)[:]
        table.class_names = _find_class_names(frame.features.to_dict())
    else:
        table.columns |= _convert_pandas_columns(frame, name)
    if _PANDAS_INDEX_COLUMN in table.columns:
        table.index_column = _PANDAS_INDEX_COLUMN
    return table


def _convert_pandas_columns(frame: Any, name: str) -> dict[str, list[Any]]:
    """Return the columns and the named index levels as Python values, with None if missing."""
    if not frame.columns.is_unique:
        repeated_name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{name}: two columns are named {repeated_name!r}")
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    if levels:
        frame = frame.reset_index(level=levels)
    return {
        str(column_name): [
            None if is_missing else _convert_numpy_value(value)
            for value, is_missing in zip(column.tolist(), column.isna(), strict=True)
        ]
        for column_name, column in frame.items()
    }


def _convert_numpy_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _convert_numpy_value(element) for key, element in value.items()}
    if isinstance(value, set | frozenset):  # their order differs between processes
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [_convert_numpy_value(element) for element in value]
    return value


def _find_class_names(feature: Any, path: tuple[str, ...] = ()) -> dict[str, list[str]]:
    """Return the names of each ClassLabel in serialized Hugging Face features, by column path."""
    if isinstance(feature, list) and feature:
        return _find_class_names(feature[0], path)
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") == "ClassLabel":
        return {".".join(path): list(map(str, feature["names"]))}
    if "_type" in feature:  # a list type has the type of its elements under `feature`
        return _find_class_names(feature.get("feature"), path)
    class_names: dict[str, list[str]] = {}
    for key, child in feature.items():
        class_names |= _find_class_names(child, (*path, key))
    return class_names
