"""Size checks for Parquet, whose encodings let a small file decode to any size."""

import io
from typing import Any

import polars as pl

from evalfleet_scheduler.datasets import files
from evalfleet_scheduler.datasets.table import check_value_count
from evalfleet_schemas.errors import InputError

# Field ids from parquet.thrift.
_FILE_SCHEMA, _FILE_ROW_GROUPS = 2, 4
_SCHEMA_TYPE, _SCHEMA_TYPE_LENGTH = 1, 2
_GROUP_COLUMNS = 1
_CHUNK_METADATA = 3
_COLUMN_VALUE_COUNT, _COLUMN_UNCOMPRESSED_SIZE, _COLUMN_SIZE_STATISTICS = 5, 6, 16
_STATISTICS_UNENCODED_SIZE = 1
_FIXED_LEN_BYTE_ARRAY = 7

# Type ids of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


def check_footer(content: bytes, name: str) -> None:
    """Check the value counts and page sizes in the footer, which Polars does not expose."""
    footer_size = int.from_bytes(content[-8:-4], "little")
    value_count = byte_count = 0
    try:
        metadata = _read_struct(io.BytesIO(content[-8 - footer_size : -8]))
        leaves = [element for element in metadata[_FILE_SCHEMA] if _SCHEMA_TYPE in element]
        for row_group in metadata[_FILE_ROW_GROUPS]:
            for leaf, chunk in zip(leaves, row_group[_GROUP_COLUMNS], strict=False):
                value_count += chunk[_CHUNK_METADATA][_COLUMN_VALUE_COUNT]
                byte_count += _estimate_column_size(leaf, chunk[_CHUNK_METADATA])
    except LookupError, TypeError, ValueError, RecursionError:
        raise InputError(f"{name}: not a readable Parquet file: its footer is invalid") from None
    check_value_count(value_count, name)
    files.check_file_size(byte_count, f"{name}, unpacked", files.MAX_FILE_BYTES)


def check_decoded_size(frame: pl.DataFrame, name: str) -> None:
    """Dictionary-encoded strings share memory in `frame`, and would not as Python objects."""
    files.check_file_size(
        sum(map(_count_string_bytes, frame)), f"{name}, unpacked", files.MAX_FILE_BYTES
    )


def _count_string_bytes(column: pl.Series) -> int:
    match column.dtype:
        case pl.List() | pl.Array():
            return _count_string_bytes(column.explode())
        case pl.Struct():
            return sum(map(_count_string_bytes, column.struct.unnest()))
        case pl.String():
            sizes = column.str.len_bytes()
        case pl.Binary():
            sizes = column.bin.size()
        case pl.Categorical() | pl.Enum():
            sizes = column.cat.len_bytes()
        case _:
            return 0
    return int(sizes.cast(pl.Int64).sum())


def _estimate_column_size(leaf: dict[int, Any], column: dict[int, Any]) -> int:
    decoded_size = column.get(_COLUMN_SIZE_STATISTICS, {}).get(_STATISTICS_UNENCODED_SIZE, 0)
    if leaf[_SCHEMA_TYPE] == _FIXED_LEN_BYTE_ARRAY:
        decoded_size = leaf[_SCHEMA_TYPE_LENGTH] * column[_COLUMN_VALUE_COUNT]
    return int(max(decoded_size, column[_COLUMN_UNCOMPRESSED_SIZE]))


def _read_struct(stream: io.BytesIO) -> dict[int, Any]:
    fields: dict[int, Any] = {}
    field_id = 0
    while header := stream.read(1)[0]:
        id_delta, type_id = divmod(header, 16)
        field_id = field_id + id_delta if id_delta else _read_value(stream, _I16)
        is_boolean = type_id in (_TRUE, _FALSE)  # the header holds the value
        fields[field_id] = type_id == _TRUE if is_boolean else _read_value(stream, type_id)
    return fields


def _read_value(stream: io.BytesIO, type_id: int) -> Any:
    if type_id in (_TRUE, _FALSE, _BYTE):
        return stream.read(1)[0]
    if type_id in (_I16, _I32, _I64):
        zigzag = _read_varint(stream)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if type_id in (_DOUBLE, _BINARY):
        return stream.read(8 if type_id == _DOUBLE else _read_varint(stream))
    if type_id in (_LIST, _SET):
        length, element_type_id = divmod(stream.read(1)[0], 16)
        if length == 15:
            length = _read_varint(stream)
        return [_read_value(stream, element_type_id) for _ in range(length)]
    if type_id == _STRUCT:
        return _read_struct(stream)
    raise ValueError(f"Parquet does not use the Thrift type {type_id}")


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a varint is longer than 10 bytes")
