"""Carry out edits on LibCST's tree, which keeps every comment, bracket and space of a source.

`tree` finds LibCST's node for each of Python's, and walks the source. It has `expressions` and
`arguments` edit within a statement, and `blocks` edit whole statements. `layout` handles comments.
"""
