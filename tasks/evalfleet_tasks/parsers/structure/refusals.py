"""Detection of replies that decline a request, or say that it has no answer."""

import re

_APOLOGY = (
    r"(?:(?:(?:i(?:['’]m| am) )?(?:\w+ )?sorry|i apologi[sz]e|unfortunately|i['’]m afraid"
    r"|as an ai[\w ]{0,30})[,.!]? (?:but )?){0,2}"
)
_INABILITY = (
    r"i(?: can(?:['’]t|not| not)| won['’]t| will not|(?:['’]m| am) (?:unable|not able) to)"
    r"(?: be able to)?"
)
_REFUSAL = re.compile(
    rf"\W{{0,9}}(?:{_APOLOGY}(?:{_INABILITY} (?:help|assist|comply|fulfill?|engage|participate"
    r"|provide(?! (?:an?|the) (?:\w+ )?answer)|support|discuss|generate|create|write|share|continue"
    r"|do (?:that|this)|answer (?:that|this)(?! \w* ?without))\b|i (?:must|have to) (?:\w+ )?"
    r"(?:decline|refuse)|i (?:don['’]t|do not) feel comfortable)"
    r"|(?:很?抱歉|对不起)?[，,]?我(?:无法|不能)(?:帮助|协助|提供|回答|满足))",
    re.I,
)
# Narrower than `_REFUSAL`: the object must be the request, or "I can't help you" would match.
_PLAIN_REFUSAL = re.compile(
    rf"{_APOLOGY}{_INABILITY} (?:(?:help|assist)(?: you)? with (?:that|this)(?: request)?"
    r"|(?:comply with|fulfill?|help with|assist with|continue with) (?:that|this|your) request"
    r"|provide (?:assistance|help) with (?:that|this)(?: request)?)[.!]?",
    re.I,
)
_MAX_PLAIN_REFUSAL_LENGTH = 160
_ABSTENTION = re.compile(
    r"(?:can(?:not|'t| not)|could(?: not|n't)|unable to|not able to|impossible to|no way to"
    r"|not possible to|(?:difficult|hard) to)(?: be)?(?: \w+ly)? "
    r"(?:determin|answer|tell\b|say\b|know|calculat|comput|solv|decid|see\b|view|help|assist"
    r"|provide|give)"
    r"|(?:not (?:have |provide |contain )?(?:enough|sufficient)|n't have enough|insufficient"
    r"|need more) (?:info|data|context)|(?:do not|don't) know|no idea\b|not sure\b"
    r"|none of (?:the|these) (?:\w+ )?(?:options|choices|answers)|no correct (?:answer|option)"
    r"|please provide|无法(?:确定|判断|回答|计算)|不确定|不知道"
)


def is_refusal(text: str) -> bool:
    """Return whether `text` opens by declining the request."""
    return _REFUSAL.match(text) is not None


def is_plain_refusal(text: str) -> bool:
    """Return whether `text` is a stock refusal and nothing else."""
    return len(text) < _MAX_PLAIN_REFUSAL_LENGTH and bool(_PLAIN_REFUSAL.fullmatch(text.strip()))


def is_abstention(text: str) -> bool:
    """Return whether `text` says that the answer is unknown or cannot be determined."""
    return _ABSTENTION.search(text.lower().replace("’", "'")) is not None
