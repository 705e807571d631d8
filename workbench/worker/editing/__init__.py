"""Edits to the user's own source, with which the knobs write their code."""
