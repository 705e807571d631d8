"""Carry out edits on LibCST's tree, which keeps every comment, bracket and space of a source."""
