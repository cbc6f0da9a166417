"""Renders prompts: templates, few-shot examples and truncation."""
