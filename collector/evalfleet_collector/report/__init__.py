"""Summarizes a run, and renders the summary as HTML, Markdown, LaTeX or JSON."""
