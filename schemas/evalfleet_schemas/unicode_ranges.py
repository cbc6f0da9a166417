"""Unicode ranges of writing systems, as the contents of a regular expression's character class."""

# Kana and Han. Example selection and baselines tokenize with it, so it determines cache keys.
CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"

# Scripts written without spaces between words. Metrics treat each character as a token.
UNSPACED_SCRIPTS = (
    f"{CJK_RANGES}"
    "\u0e00-\u0eff"  # Thai and Lao
    "\u0f00-\u0fff"  # Tibetan
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3005-\u3007\u31f0-\u31ff"  # iteration marks, ideographic zero and small katakana
    "\uf900-\ufaff\U00020000-\U000323af"  # further Han ideographs
)
