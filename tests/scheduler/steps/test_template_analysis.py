"""`find_sibling_steps` lists only the steps that are certain to be read."""

import pytest

from evalfleet_scheduler.steps.template_analysis import find_sibling_steps


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ steps.a }} {{ steps['b'] | upper }} {{ steps.c.x }}", "bc"),
        ("{{ steps.a ~ steps.b }} {{ steps.a }}", "b"),
        ("{% set votes = [steps.a, steps.b] %}{{ votes }}", "b"),
        ("{{ steps.a }}{% if steps.b %}{{ steps.c }}{% endif %}{{ steps.d }}", "bd"),
        ("{% if steps.a %}{{ steps.b }}{% elif steps.c %}{% else %}{{ steps.d }}{% endif %}", ""),
        ("{% if input %}{{ steps.a }}{{ steps.b }}{% else %}{{ steps.c }}{% endif %}", "b"),
        ("{% if input %}{{ steps.a }}{{ steps.b }}{% else %}{{ steps.a }}{% endif %}", ""),
        ("{% if input %}{% elif steps.a %}{% elif steps.b %}{% endif %}", ""),
        ("{{ steps.b if steps.a else steps.c }}", ""),
        ("{{ steps.a or steps.b }} {{ steps.c and steps.d }}", "c"),
        ("{{ steps.a < steps.b < steps.c }}", "b"),
        ("{% for x in steps.a if steps.b %}{{ steps.c }}{% else %}{{ steps.d }}{% endfor %}", ""),
        ("{{ steps.a }}{% macro show(x=steps.b) %}{{ steps.c }}{% endmacro %}", ""),
        ("{{ steps[input] }}{% if input %}{{ steps.a }}{{ steps.b }}{% endif %}", ""),
        ("{{ steps.a }}{% set steps = row %}{{ steps.b }}", ""),
    ],
)
def test_siblings_exclude_conditional_reads(source, expected):
    assert "".join(find_sibling_steps(source).get("a", ())) == expected


def test_siblings_span_a_prompts_templates():
    assert find_sibling_steps("{{ steps.a }}", "{{ steps.b }}")["a"] == ("b",)
