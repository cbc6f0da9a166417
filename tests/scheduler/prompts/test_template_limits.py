"""Templates are bounded in time and memory, and the limits change no rendered text."""

import random
import time

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from evalfleet_scheduler.prompts import render_budget
from evalfleet_scheduler.prompts.template import Template, TemplateError

INPUT = "Ab <c>\td, www.example.org\n é"
CONTEXT = {"labels": ["b", "a"], "examples": [{"input": "x", "n": 2}, {"input": "y", "n": 1}]}
HUGE = 10**12  # an unchecked allocation of this size fails at once, with another message
BIG = "{% set big = input * 100000 %}"


def render_source(source):
    return Template(source).bind_context(CONTEXT)(lambda name: INPUT)


def repeat_assignment(initial, expression):
    return (
        f"{{% set ns = namespace(v={initial}) %}}{{% for i in range(26) %}}"
        f"{{% set ns.v = {expression} %}}{{% endfor %}}"
    )


UNBOUNDED_EXPRESSIONS = [
    *[f"input.{method}({HUGE})" for method in ("center", "ljust", "rjust", "zfill", "expandtabs")],
    *[f"input | {name}({HUGE})" for name in ("center", "indent")],
    f"'constant' | center({HUGE})",
    f"input.encode().center({HUGE})",
    f"(input | safe).ljust({HUGE})",
    f"(input | attr('ljust'))({HUGE})",
    f"(1).to_bytes(length={HUGE})",
    f"'%{HUGE}s' % input",
    f"'%*s' | format({HUGE}, input)",
    f"'%.{HUGE}f' | format(1.5)",
    f"'{{:{HUGE}}}'.format(input)",
    f"'{{:{{}}}}'.format(input, '{HUGE}')",
    f"'{{a:{HUGE}}}'.format_map({{'a': input}})",
    "('{0}' * 100000).format(big)",
    "('%(a)s' * 100000) % {'a': big}",
    "big.join(big)",
    "range(100000) | join(big)",
    "range(100000) | map(attribute='x', default=big) | join",
    "big.replace('', big)",
    "big | replace('A', big)",
    "big.translate({65: big})",
    "big | wordwrap(5, wrapstring=big)",
    f"labels | batch({HUGE}, 'x') | list",
    f"labels | slice({HUGE}) | list",
    f"labels | tojson({HUGE})",
    f"5 | round(-{HUGE})",
    "[big] * 100000",
    "9 ** (9 ** 9)",
    "range(100000) | map('center', 900000) | list",
    "range(100000) | select('in', [-1] * 500000) | list",
    "([[1] * 10] * 100000) | sum(start=[])",
    "('a' * 5000000) | wordwrap(1)",
    "('<a>' * 3000000) | striptags | sort",
]
LOOP = "{% for i in range(100000) %}"
UNBOUNDED_TEMPLATES = [
    *[f"{BIG}{{{{ {expression} }}}}" for expression in UNBOUNDED_EXPRESSIONS],
    LOOP * 3 + "{% endfor %}" * 3,
    LOOP + "{% for j in range(100000) if false %}{% endfor %}{% endfor %}",
    BIG + LOOP + "{{ big }}{% endfor %}",
    BIG + "{% set text %}" + LOOP + "{{ big[:900000] }}{% endfor %}{% endset %}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f(input) }}",
    "{% for i in range(99) recursive %}{{ loop(range(99)) if loop.depth < 9 }}{% endfor %}",
    *[
        repeat_assignment("input", expression)
        for expression in ("ns.v ~ ns.v", "ns.v + ns.v", "[ns.v, ns.v]", "dict(a=ns.v, b=ns.v)")
    ],
    repeat_assignment("3", "ns.v * ns.v"),
]


@pytest.mark.parametrize("source", UNBOUNDED_TEMPLATES)
def test_unbounded_template_is_rejected_with_the_limit(source, monkeypatch):
    monkeypatch.setattr(render_budget, "MAX_CPU_SECONDS", 0.05)
    monkeypatch.setattr(render_budget, "MAX_TOTAL_SIZE", 50_000_000)
    start = time.thread_time()
    with pytest.raises(TemplateError, match="limit"):
        render_source(source)
    assert time.thread_time() - start < 2


def test_repeated_inserts_are_limited_on_the_fast_path():
    render = Template("{% for i in range(1000) %}{{ input }}{% endfor %}").bind_context({})
    assert render(lambda name: "ab") == "ab" * 1000
    with pytest.raises(TemplateError, match="limit of 20,000,000 characters"):
        render(lambda name: "a" * 100_000)


def test_accumulating_in_a_loop_stays_within_the_limits():
    source = (
        "{% set ns = namespace(text='', parts=[]) %}{% for i in range(5000) %}"
        "{% set ns.text = ns.text ~ input %}{% set ns.parts = ns.parts + [input] %}{% endfor %}"
        "{{ ns.text == ns.parts | join }}"
    )
    assert render_source(source) == "True"


def test_random_templates_render_as_in_plain_jinja():
    reference = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    operations = [
        *[
            "@ ~ 1 ~ none",
            "@ + @",
            "@ * 2",
            "(@ | string)[1:4]",
            "[@, (1, @)]",
            "{'k': @}",
            "'%5s%%' % @",
        ],
        *["'{:>9}{a}'.format(@, a=1)", "'-'.join(@)", "@.replace('A', 'zz', 1)", "@.center(40)"],
        *["@.split()", "@.expandtabs(tabsize=2)", "@.translate({65: 'xy'})", "@ | join(', ')"],
        *["@ | replace('a', 2)", "@ | indent(2, true)", "@ | wordwrap(5)", "@ | tojson(indent=1)"],
        *["@ | batch(2, 0) | list", "@ | slice(2) | list", "@ | map('upper') | list", "@ | sort"],
        *["@ | truncate(9)", "@ | e", "@ | urlize", "@ | length", "@ | sum(attribute='n')"],
        *["'%(a)s' | format(a=@)", "@ | join('/', attribute='input')", "@ | round(1)", "@ | title"],
    ]
    statements = [
        "{{ @ }}",
        "{% for a, b in [(@, 1)] if b %}{{ a }}{{ loop.length }}{% else %}none{% endfor %}",
        "{% for a in labels %}{% set b = a %}{{ @ }}{{ b.zfill(3) }}{% endfor %}",
        "{% macro f(a) %}<{{ a }}{{ varargs }}>{% endmacro %}{{ f(@, 2) }}",
        "{% set text | trim %} {{ @ }} {% endset %}{% filter upper %}{{ text }}{% endfilter %}",
        "{% set ns = namespace(v=@) %}{{ ns.v }}",
    ]
    generator, compared_count = random.Random(0), 0
    for _ in range(250):
        expression = generator.choice(["input", "labels", "examples", "'a b'", "2.55", "7"])
        for operation in generator.choices(operations, k=generator.randint(1, 2)):
            expression = f"({operation.replace('@', expression)})"
        source = generator.choice(statements).replace("@", expression)
        try:
            expected = reference.from_string(source).render(CONTEXT, input=INPUT)
        except TypeError, ValueError, AttributeError, jinja2.TemplateError:
            continue
        assert render_source(source) == expected, source
        compared_count += 1
    assert compared_count > 100
