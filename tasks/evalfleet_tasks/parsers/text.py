"""Free-text answers."""

import re

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import Candidate, Strength, select_answer
from evalfleet_tasks.parsers.structure.continuations import split_at_next_item
from evalfleet_tasks.parsers.structure.cues import Statement, find_statements
from evalfleet_tasks.parsers.structure.fields import parse_json_fields
from evalfleet_tasks.parsers.structure.refusals import is_plain_refusal
from evalfleet_tasks.parsers.structure.sentences import Sentence, get_first_sentence

_LEADING_CUE = re.compile(r"[\s*]*+(?:(?:final )?answer|答案|回答)[\s*]*+[:：][\s*]*", re.I)
# The words that may precede a cue in its sentence. Others make it part of the text's content.
_CUE_PREFIX = re.compile(
    r"[\W_]*(?:(?:so|thus|therefore|hence|then|finally|in conclusion|i think|i believe"
    r"|based on [\w ]{1,40}|.*, so|所以|因此),? ?，?)?(?:(?:the|my|our|la|die) )?\**"
    r"(?:(?:final|correct|best|short|最终|正确)[ _]?)?"
)
_VALUE_END = re.compile(
    r"\n\s*\n|\n[ *#]*(?:explanation|reason\w*|confidence|source|note)\W{0,3}:|\n\\\]|\n\$\$"
    r"|\. I hope it is correct",
    re.I,
)
_ANSWER_LINE = re.compile(r"\n[ *#]*(?:answer|a|output|assistant|答案|回答|输出)\** ?[:：]", re.I)
_WRAPPER = re.compile(
    r"\*\*([^*]+)\*\*|\"([^\"]+)\"|`([^`]+)`|\$([^$]+)\$|\\\((.+)\\\)|\\text(?:bf)?\{([^{}]+)\}"
)
_SOURCE = (
    r"(?:the |this |that )?(?:(?:given|provided|available|above) )?"
    r"(?:context|passage|text|paragraph|document|article|excerpt|information)s?"
    r"(?: (?:given|provided|available|above))?"
)
_FROM_SOURCE = rf"(?:from|in|by|with|using|given|within|based (?:\w+ )?on|according to) {_SOURCE}"
_QUESTION = r"(?:it|this|that|(?:the|this|that|your) question)"
_NO_ANSWER = (  # compiled on first use
    r"(?:(?:(?:i'm |i am )?sorry|unfortunately),? (?:but )?)?"
    rf"(?:{_FROM_SOURCE},? )?"
    rf"(?:(?:{_QUESTION}|(?:the|an) answer(?: to {_QUESTION})?|(?:the|this|that) information"
    r"|there|i) (?:(?:is|was|am) )?|(?:it's|there's|i'm) )?"
    r"(?:unanswerable|not answerable|n/a|none|not applicable|unknown"
    r"|no ?answer(?: (?:is |was |can be )?(?:found|given|provided|available|possible))?"
    r"|(?:can ?not|can't|could not|couldn't) be (?:answered|determined|found|inferred)"
    r"|(?:can ?not|can't|(?:unable|impossible|not possible) to) (?:answer|determine|find|tell|say)"
    rf"(?: {_QUESTION}| (?:the|an) answer(?: to {_QUESTION})?)?"
    r"|not (?:explicitly )?(?:mentioned|stated|specified|provided|given|found|available)"
    rf"|not (?:present |contained )?in {_SOURCE}|(?:do not|don't) know"
    r"|(?:no|not enough|insufficient|(?:do not|don't) have enough) (?:information|context)"
    rf"(?: (?:is )?(?:given|provided|available))?(?: in {_SOURCE})?"
    rf"(?: to (?:answer|determine)(?: {_QUESTION}| the answer)?)?"
    rf"|{_SOURCE} (?:does not|doesn't|do not|don't) (?:explicitly )?"
    r"(?:say|state|mention|specify|answer|provide|contain|give|include)\b"
    r"(?:(?! but | however| although | though | so )[^.,;:])*"
    r"|无法回答|无法确定|没有答案|无答案)"
    rf"(?:,? {_FROM_SOURCE})?"
)
_NO_ANSWER_END = re.compile(r"[.!。]\s|\n|, (?:as|because|since) | because | [-–—] |: | \(")
_GUESS = re.compile(r"\b(?:however|probably|likely|guess|answer (?:is|would be))\b|^but\b")
_MAX_NO_ANSWER_LENGTH = 600
_MAX_PHRASE_VALUE_WORDS = 40
_MAX_EXPLAINED_VALUE_WORDS = 5
_MAX_EXPLANATION_LENGTH = 300
_MAX_NESTING = 8


def parse_full_text(reply: ParserInput) -> str | None:
    """Return the whole reply without a leading answer cue: for summaries and translations."""
    if reply.is_truncated or is_plain_refusal(reply.text):
        return None
    cue = _LEADING_CUE.match(reply.text)
    return reply.text[cue.end() if cue else 0 :].strip() or None


def parse_short_answer(reply: ParserInput) -> str | None:
    """Return the stated final answer, or else the whole reply. The function is idempotent."""
    text = reply.text.strip()
    is_truncated, question = reply.is_truncated, reply.question
    for _ in range(_MAX_NESTING):
        own_text = remove_invented_items(text, question)
        is_truncated = is_truncated and own_text == text
        answer = _find_stated_answer(own_text, is_truncated)
        if answer is None:
            answer = parse_full_text(ParserInput(own_text, is_truncated))
        depends_on_question = question and "\n" in text
        if answer is None or (answer == text and not depends_on_question):
            return answer
        text, is_truncated, question = answer, False, ""
    return None


def is_no_answer(text: str) -> bool:
    """Return whether `text` says that the question has no answer, and offers none after that."""
    if len(text) > _MAX_NO_ANSWER_LENGTH:
        return False
    text = re.sub(r'[*`"<>\[\]]', "", text.lower().replace("’", "'").replace("_", " ")).strip()
    statement, *explanation = _NO_ANSWER_END.split(text, maxsplit=1)
    if not re.fullmatch(_NO_ANSWER, statement.strip(" .!。'()")):
        return False
    return not (explanation and _GUESS.search(explanation[0]))


def remove_invented_items(text: str, question: str) -> str:
    """Return the text before a further question and answer, if that text is itself an answer."""
    split = split_at_next_item(text, question)
    if not split or split.overlap == 1:
        return text
    if find_statements(split.before):
        return split.before
    is_bare_answer = (
        "\n" not in split.before
        and not split.before.endswith(":")
        and split_at_next_item(f"\n{split.before}", "") is None
        and Sentence(split.before).is_assertion
    )
    return split.before if is_bare_answer and _ANSWER_LINE.search(split.after) else text


def _find_stated_answer(text: str, is_truncated: bool) -> str | None:
    for field in parse_json_fields(text) or ():
        if field.key in ("answer", "final answer") and field.value.strip():
            return field.value.strip()
    candidates = []
    for statement in find_statements(text):
        value = _extract_value(text, statement, is_truncated)
        if value:
            candidates.append(Candidate({value}, statement.strength))
    return select_answer([candidates]).answer


def _extract_value(text: str, statement: Statement, is_truncated: bool) -> str | None:
    """Return the stated answer, or None if the cue is more likely a part of the text's content."""
    if statement.kind == "tag":
        return text[statement.start : statement.end].strip()
    if statement.kind == "box":
        return unwrap_value(text[statement.start : statement.end])
    if statement.keyword in ("option", "choice", "output", "输出"):
        return None
    if not _CUE_PREFIX.fullmatch(statement.prefix):
        return None
    end = _VALUE_END.search(text, statement.start)
    if is_truncated and not end:
        return None
    value = text[statement.start : end.start() if end else len(text)].strip()
    remaining_length = len(text) - statement.start - len(value)
    if statement.kind != "phrase":
        is_labelled = bool(end and end[0].endswith(":")) or statement.strength > Strength.STATEMENT
        is_short = len(value.split(maxsplit=99)) <= _MAX_PHRASE_VALUE_WORDS
        if remaining_length > _MAX_EXPLANATION_LENGTH and not is_labelled and not is_short:
            return None
        return unwrap_value(value)
    sentence = get_first_sentence(value.partition("\n")[0])
    remaining_length += len(value) - len(sentence)
    word_limit = _MAX_EXPLAINED_VALUE_WORDS if remaining_length else _MAX_PHRASE_VALUE_WORDS
    is_explicit = statement.strength == Strength.FINAL_STATEMENT
    if not is_explicit and remaining_length > _MAX_EXPLANATION_LENGTH:
        return None
    if not is_explicit and len(sentence.split()) > word_limit:
        return None
    return unwrap_value(sentence)


def unwrap_value(value: str) -> str:
    """Remove the final period and the Markdown, quotes or math delimiters around `value`."""
    for _ in range(_MAX_NESTING):
        value = value.strip().removesuffix("。")
        if not re.search(r"(?:\.[A-Za-z]|\.|\\right)\.$", value[-8:]):
            value = value.removesuffix(".")
        if value.count("**") == 1:
            value = value.removesuffix("**").removeprefix("**")
        wrapper = _WRAPPER.fullmatch(value)
        if not wrapper or "\\)" in wrapper[wrapper.lastindex or 0]:
            break
        value = wrapper[wrapper.lastindex or 0]
    return value.strip()
