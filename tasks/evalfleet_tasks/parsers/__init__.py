"""Parsers that extract a prediction from a model reply, or report that there is none.

`common.parse_response` removes reasoning, calls a task's parser and assigns the status. A parser
collects candidate answers (`answer_parser`, using the `structure` and `mentions` subpackages), and
`evidence.select_answer` decides between them. The other modules hold one task type's syntax each.
"""
