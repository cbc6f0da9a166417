"""Analysis of a reply that is common to all task types: reasoning, sentences, cues and fields."""
