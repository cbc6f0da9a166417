"""Static analysis of step templates: which steps are certain to be read together."""

from collections.abc import Mapping, Sequence
from functools import cache

from jinja2 import nodes

from evalfleet_scheduler.prompts.sandbox import Sandbox
from evalfleet_scheduler.prompts.template import Template

type _Block = Sequence[nodes.Node]  # nodes that are evaluated in order, all or none
type _StepNames = tuple[str, ...]

parse_template = cache(Template)


def wrap_expression(source: str) -> str:
    """Return the template that prints an expression, written with or without braces."""
    return "{{ " + source.replace("{{", "(").replace("}}", ")") + " }}"


@cache
def find_sibling_steps(*sources: str) -> Mapping[str, _StepNames]:
    """Map each step that the templates read to the other steps that are then certain to be read.

    The templates are rendered one after another. A step in a branch or a loop body is a sibling
    only of the steps before it in that block, so it is never requested speculatively.
    """
    environment = Sandbox()
    tree = nodes.Template([node for source in sources for node in environment.parse(source).body])
    if not _is_analyzable(tree):
        return {}
    later_steps: dict[str, _StepNames] = {}
    unconditional_steps = _visit_block(tree.body, (), later_steps)
    return {
        name: tuple(other for other in dict.fromkeys(later + unconditional_steps) if other != name)
        for name, later in later_steps.items()
    }


def _is_analyzable(tree: nodes.Template) -> bool:
    """Return whether `steps` is only used as `steps.NAME`, and no loop is left early."""
    use_count = sum(name.name == "steps" for name in tree.find_all(nodes.Name))
    literal_count = sum(_get_step_name(node) is not None for node in tree.find_all(nodes.Expr))
    has_loop_exit = bool(tree.find(nodes.Break) or tree.find(nodes.Continue))
    return use_count == literal_count and not has_loop_exit


def _visit_block(
    block: _Block, steps_after: _StepNames, later_steps: dict[str, _StepNames]
) -> _StepNames:
    """Return the steps that are certain to be read from the start of `block` onwards.

    `steps_after` are those that are certain to be read after it. For each step that `block`
    names, `later_steps` is narrowed to the steps that follow every one of its occurrences.
    """
    for node in reversed(block):
        if (name := _get_step_name(node)) is not None:
            candidates = later_steps.get(name, steps_after)
            later_steps[name] = tuple(other for other in candidates if other in steps_after)
            steps_after = tuple(dict.fromkeys((name, *steps_after)))
        else:
            unconditional_children, branches = _split_children(node)
            for branch in branches:
                _visit_block(branch, steps_after, later_steps)
            steps_after = _visit_block(unconditional_children, steps_after, later_steps)
    return steps_after


def _split_children(node: nodes.Node) -> tuple[_Block, list[_Block]]:
    """Return the children that are always evaluated with `node`, and the blocks that may not be."""
    match node:
        case nodes.If():
            return [node.test], [node.body, *([branch] for branch in node.elif_), node.else_]
        case nodes.CondExpr():
            return [node.test], [[branch] for branch in (node.expr1, node.expr2) if branch]
        case nodes.And() | nodes.Or():
            return [node.left], [[node.right]]
        case nodes.Compare():  # a chain such as `a < b < c` short-circuits
            return [node.expr, node.ops[0]], [[operand] for operand in node.ops[1:]]
        case nodes.For():
            return [node.iter], [[node.test] if node.test else [], node.body, node.else_]
        case nodes.Macro() | nodes.CallBlock() | nodes.Block():
            return [], [[child] for child in node.iter_child_nodes()]
    return list(node.iter_child_nodes()), []


def _get_step_name(node: nodes.Node) -> str | None:
    match node:
        case nodes.Getattr(node=nodes.Name(name="steps")):
            return node.attr
        case nodes.Getitem(node=nodes.Name(name="steps"), arg=nodes.Const(value=str(name))):
            return name
    return None
