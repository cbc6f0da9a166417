import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.json_values import parse_json


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"a": 1} which shows', '{"a": 1}'),
        ('{"a": 1}\nFrom pages [3-4] and [5].', '{"a": 1}'),
        ('In [0, 1) it is {"a": 1}', '{"a": 1}'),
        ('{"a": 1}\nAn empty result would be {} or [].', '{"a": 1}'),
        ('[{"a": 1}]\nSee [2].', '[{"a": 1}]'),
        ('Draft: {"a": 1}\nCorrected: {"a": 2}', '{"a": 2}'),
        ('```json\n{"a": 1}\n```\nUnlike {"a": 2}.', '{"a": 1}'),
        ("{}", "{}"),
        ("[1, 2]", "[1, 2]"),
        ('{"a": {"b": 1}, "c', None),
        ('{"a": 1}\nCorrected: {"a": 2,', None),
        ("no value", None),
    ],
)
def test_value_among_prose(reply, expected):
    assert parse_json(ParserInput(reply)) == expected


@settings(derandomize=True)
@given(
    st.dictionaries(st.text('ab{}[]"`'), st.integers() | st.text('ab{}[]"`')),
    st.sampled_from(["{}", "Here [1]:\n```json\n{}\n```", "Sure. {} Done [2]"]),
)
def test_object_is_found_in_any_template(value, template):
    assert json.loads(parse_json(ParserInput(template.format(json.dumps(value))))) == value
