"""Candidate answers, and the rule that selects one for every task type."""

from collections.abc import Iterable, Sequence, Set
from enum import IntEnum, auto
from typing import NamedTuple

# The answers that a piece of text gives: empty if it gives none, several if it is ambiguous. None
# stands for an answer that is not usable, such as a negated one or a part of an expression.
type Answers = Set[str | None]

NO_ANSWERS: Answers = frozenset()
UNUSABLE: Answers = frozenset([None])


class Strength(IntEnum):
    """How strongly the position and wording of an answer mark it as the reply's answer."""

    MENTION = auto()  # anywhere in the prose
    ASSERTION = auto()  # the subject of a sentence that responds to the question
    EMPHASIS = auto()  # bold, and not a heading
    FIELD = auto()  # under a key that is not known to name the answer
    CONCLUSION = auto()  # "Therefore, ...", a conditional cue, or alone at the start or the end
    QUALIFIED_STATEMENT = auto()  # a cue in a list item, or a weak one such as "the best option is"
    STATEMENT = auto()  # "Answer: ...", "the answer is ...", \boxed{...}
    FINAL_STATEMENT = auto()  # "Final answer: ...", <answer>...</answer>


class Candidate(NamedTuple):
    answers: Answers
    strength: Strength


class Decision(NamedTuple):
    answer: str | None
    strength: Strength | None  # None if there was no candidate


def select_answer(groups: Iterable[Sequence[Candidate]], allow_revision: bool = True) -> Decision:
    """Return the answer on which the strongest candidates agree. A conflict gives no answer.

    `groups` is ordered from the strongest evidence to the weakest and is consumed only as far as
    needed. Each group is in text order. With `allow_revision`, a later statement replaces an
    earlier one of the same strength instead of conflicting with it.
    """
    for group in groups:
        candidates = [candidate for candidate in group if candidate.answers]
        if not candidates:
            continue
        strength = max(candidate.strength for candidate in candidates)
        answers: set[str | None] = set()
        for candidate in candidates:
            if candidate.strength != strength:
                continue
            if allow_revision and strength >= Strength.STATEMENT:
                answers.clear()
            answers.update(candidate.answers)
        return Decision(answers.pop() if len(answers) == 1 else None, strength)
    return Decision(None, None)
