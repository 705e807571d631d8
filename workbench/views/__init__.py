"""Plots, tables, sentences and reports, from records alone."""
