"""BLEU as the evaluator of SemEval-2023 Task 5 (clickbait spoiling) computes it for one post."""

import re
import string
import warnings
from collections.abc import Callable
from functools import lru_cache

from platformdirs import user_cache_path
lazy import nltk
lazy from nltk.tokenize import NLTKWordTokenizer, PunktTokenizer
lazy from nltk.translate.bleu_score import sentence_bleu

from evalfleet_tasks.protocols import Item, Metric

_NLTK_PACKAGES = {"stopwords": "corpora/stopwords", "punkt_tab": "tokenizers/punkt_tab/english/"}
_MAX_NGRAM_ORDER = 4


class SemevalBleu(Metric):
    """An item's references are the parts of one answer, not alternatives."""

    item_fields = ("references",)

    def prepare(self) -> None:
        _download_nltk_packages()
        tokenize = _build_2022_tokenizer()
        stop_words = set(nltk.corpus.stopwords.words("english"))

        @lru_cache(100_000)
        def get_tokens(text: str) -> list[str]:
            # The evaluator removes stop words before lowercasing, and any substring of
            # string.punctuation.
            tokens = (token for token in tokenize(text) if token not in stop_words)
            return [token.lower() for token in tokens if token not in string.punctuation]

        self._get_tokens = get_tokens

    def score_item(self, item: Item) -> float:
        predicted = self._get_tokens(item.prediction)
        expected = self._get_tokens(" ".join(item.references))
        order = min(_MAX_NGRAM_ORDER, len(predicted), len(expected))
        if order == 0:
            return 0.0
        with warnings.catch_warnings(action="ignore"):  # NLTK warns of orders without a match
            return float(sentence_bleu([expected], predicted, (1 / order,) * order))


def _download_nltk_packages() -> None:
    """Download the packages that NLTK cannot find. Raises ValueError on failure."""
    directory = str(user_cache_path("evalfleet") / "nltk")
    nltk.data.path.append(directory)
    for package, path in _NLTK_PACKAGES.items():
        try:
            nltk.data.find(path)
        except LookupError:
            if not nltk.download(package, directory, quiet=True):
                raise ValueError(
                    f"semeval_bleu needs NLTK's {package}, which could not be downloaded; "
                    "set NLTK_DATA to a directory that has it"
                ) from None


def _build_2022_tokenizer() -> Callable[[str], list[str]]:
    """Return `word_tokenize` as the evaluator had it. Later versions split more tokens."""
    sentences, words = PunktTokenizer(), NLTKWordTokenizer()
    quote_before_single_letter = re.compile(r"'(?=[^\Wmtsdn]\b)", re.I), "' "
    words.STARTING_QUOTES = [*words.STARTING_QUOTES[:-1], quote_before_single_letter]
    words.PUNCTUATION = [rule for rule in words.PUNCTUATION if not rule[0].search("a—b")]
    words.ENDING_QUOTES = [rule for rule in words.ENDING_QUOTES if not rule[0].search("\n")]

    def tokenize(text: str) -> list[str]:
        # Typographic quotes did not affect sentence boundaries then, so mask them.
        spans = sentences.span_tokenize(re.sub("[‘’“”«»]", "¤", text))
        return [word for start, end in spans for word in words.tokenize(text[start:end])]

    return tokenize
