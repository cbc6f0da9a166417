"""What a column's name says about its role. Names are compared in the form of `make_name_key`."""

import re
import unicodedata

# fmt: off
# Gold columns, by strength of evidence. Different columns of one tier are ambiguous.
EXPLICIT_GOLD_NAMES = (
    "gold", "golds", "gold_label", "gold_labels", "gold_answer", "gold_answers", "golden_answers",
    "ground_truth", "ground_truths", "groundtruth", "true_label", "correct_label", "correct_answer",
    "correct_answers", "correct_option", "answer_key", "answerkey", "expected_answer",
    "expected_output", "expected_label", "reference_answer", "final_answer", "final_decision",
    "ideal",
)
CONVENTIONAL_GOLD_NAMES = (
    "label_text", "label_name", "label", "labels", "answer", "answers", "answers_spans",
    "expected", "标签", "答案",
)
# These describe a question and do not answer it, but may be what a text is classified by.
ATTRIBUTE_NAMES = (
    "category", "categories", "topic", "topics", "tag", "tags", "score", "rating", "quality",
    "overall",
)
SUMMARY_NAMES = "summary", "highlights", "tldr"
OUTPUT_NAMES = (
    "target", "targets", "output", "solution", "response", "completion", "best_answer", "corrected",
)
PLAUSIBLE_GOLD_NAMES = (
    "class", "class_index", "y", "reference", "references", "translation", "correct", "cop",
    "truth", "intent", "sentiment", "emotion", "emotions", "stance", "verdict", "similarity",
    "stars", *OUTPUT_NAMES, *SUMMARY_NAMES, *ATTRIBUTE_NAMES,
)
# These are the gold only if a file has nothing else.
PROVENANCE_NAMES = "author", "lang", "language", "country"
# The last word of a compound name, such as `airline_sentiment`.
GOLD_SUFFIXES = (
    "label", "labels", "answer", "class", "category", "sentiment", "intent", "verdict", "score",
    "rating",
)
# A column with one of these words is never shown, because it may reveal the gold value.
ANSWER_WORDS = frozenset((
    "answer", "answers", "label", "gold", "solution", "explanation", "rationale", "reason",
    "reasoning", "cot", "selected", "summary",
))
PREDICTION_WORDS = frozenset(("pred", "predicted", "prediction", "predictions", "model", "llm"))

QUESTION_NAMES = (
    "stem", "question_stem", "question", "problem", "instruction", "query", "prompt", "q", "问题",
)
# In order of preference.
INPUT_NAMES = (
    "input", "inputs", "stem", "question_stem", "question", "instruction", "text", "sentence",
    "headline", "title", "premise", "review", "query", "prompt", "problem", "claim", "goal", "ctx",
    "tweet", "utterance", "source", "src", "content", "message", "article", "document", "dialogue",
    "body", "q", "标题", "文本", "问题",
)
PASSAGE_NAMES = (
    "context", "contexts", "passage", "paragraph", "paragraphs", "story", "article", "document",
)
# The prompts show these besides the input. Any other column might reveal the gold value.
CONTEXT_NAMES = (
    *PASSAGE_NAMES, "content", "body", "abstract", "description", "title", "sentence", "question",
    "instruction", "input", "premise", "hypothesis", "evidence", "word", "aspect", "text_pair",
    "正文", "内容",
)
_METADATA_WORDS = frozenset((
    "split", "fold", "subset", "dataset", "meta", "metadata", "annotator", "annotators", "worker",
    "user", "username", "email", "note", "notes", "comments", "remarks", "version", "confidence",
    "time", "length",
))
_IDENTIFIER_WORDS = frozenset(("id", "idx", "ind", "index", "uid", "uuid", "guid", "qid"))
_LANGUAGE_NAMES = frozenset((
    "ar", "cs", "de", "en", "es", "fi", "fr", "hi", "it", "ja", "ko", "nl", "pl", "pt", "ro", "ru",
    "sv", "tr", "uk", "zh", "arabic", "chinese", "dutch", "english", "french", "german", "hindi",
    "italian", "japanese", "korean", "portuguese", "russian", "spanish",
))
# fmt: on
OPTION_LIST_NAMES = "choices", "options", "endings", "answer_choices", "选项"
UNIT_TEST_NAMES = "test", "tests", "test_list", "test_cases", "entry_point"
GOLD_NAME_TIERS = EXPLICIT_GOLD_NAMES, CONVENTIONAL_GOLD_NAMES, PLAUSIBLE_GOLD_NAMES

OPTION_NAME = re.compile(r"(?:(?:option|opt|choice|answer|ending|op|sol|选项)_?)[a-j\d]|[a-j]")
PAIR_MEMBER_NAME = re.compile(r"(?:sentence|sent|question|text|s|q)(?:_?[12]|_[ab])|[12]_string")
GENERATED_NAME = re.compile(r"column\d+|unnamed_\d+|\d+")
_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


def make_name_key(name: str) -> str:
    """Return a name, or the last segment of a path, in snake case: `data.postText`, `post_text`."""
    if " " not in name:
        name = name.rpartition(".")[2]
    words = _WORD_BOUNDARY.split(unicodedata.normalize("NFKC", name))
    return "_".join(word.casefold() for word in words if word)


def format_words(name: str) -> str:
    """Return a name as words for a prompt, without any characters that Jinja would interpret."""
    return re.sub(r"[\W_]+", " ", name).strip()


def get_last_word(key: str) -> str:
    """Return the last word without its number: `label` for `worker_label2`."""
    return key.rstrip("0123456789_").rpartition("_")[2]


def is_gold_name(key: str) -> bool:
    return any(key in tier for tier in GOLD_NAME_TIERS)


def is_answer_name(key: str) -> bool:
    """Return whether the name says that the column has answers, whatever their form."""
    return key in EXPLICIT_GOLD_NAMES or key in ("answer", "answers", "expected", "答案")


def is_input_name(key: str) -> bool:
    return key in INPUT_NAMES or key in CONTEXT_NAMES or bool(PAIR_MEMBER_NAME.fullmatch(key))


def is_identifier_name(key: str) -> bool:
    return get_last_word(key) in _IDENTIFIER_WORDS


def is_metadata_name(key: str) -> bool:
    return key == "name" or not _METADATA_WORDS.isdisjoint(key.split("_"))


def is_language_name(key: str) -> bool:
    return key in _LANGUAGE_NAMES
