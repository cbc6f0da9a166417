"""The fast path of templates that only insert fields."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet_scheduler.prompts.template import Template


@pytest.mark.parametrize(
    "source",
    [
        "a {{ input }} b {{ row.items }} {{ row['x y'] }}{{ input }}",
        "{% for e in examples %}{{ e }}{{ input }}{% else %}none{% endfor %}",
        "{% filter upper %}{{ input }}{% endfilter %}",
        "{% set text %}{{ input }}{% endset %}{{ text | length }}",
        "{% if input %}some{% endif %}{{ input[:2] }}",
        "{% for input in examples %}{{ input }}{% endfor %}{{ row.a }}",
    ],
)
@given(st.text())
def test_fast_path_output_equals_jinja_output(source, text):
    template = Template(source)
    context = {"examples": ["{{ 1 }}", "two"]}

    def get_field(name):
        return f"{text}{name or ''}"

    assert template.bind_context(context)(get_field) == template.render(context, get_field)
