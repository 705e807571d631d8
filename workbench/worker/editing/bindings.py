"""Find the assignments whose value a variable may have where it is read."""

import ast

from workbench.capture.loops.syntax import Loop, is_compound, start_of
from workbench.capture.reading import end_of
from workbench.worker.editing.source import At, Source


def reaching(use: At, name: str, sources: list[Source]) -> list[At]:
    """Return the bindings of `name` that no later one has surely replaced by the time of a use.

    `sources` share their global names with that of the use, and are in the order in which they run.
    """
    scopes = use.source.scopes
    own = scopes.bindings(name, use.node)
    if own and own is not scopes.bound_in(use.source.tree, name):  # a local variable
        sources = [use.source]
    bindings: list[At] = []
    for source in sources:
        nodes = own if source is use.source else source.scopes.bound_in(source.tree, name)
        bindings += in_order(source, nodes)
    before = [binding for binding in bindings if _precedes(binding, use, sources)]
    after = [binding for binding in bindings if binding not in before]

    # A binding further down counts too if the use may run after it: in a loop, or in a function.
    is_in_a_loop = any(isinstance(outer, Loop) for outer in scopes.ancestors(use.node))
    is_in_another_scope = any(scopes.scope_of(node) is not use.scope for node in own)
    is_bound_in_a_later_cell = any(binding.source is not use.source for binding in after)
    is_deferred = use.scope is not use.source.tree and is_bound_in_a_later_cell
    if is_in_a_loop or is_in_another_scope or is_deferred or not before:
        return since_last_sure(before) + after
    return since_last_sure(before)


def in_order(source: Source, bindings: list[ast.AST]) -> list[At]:
    return [At(source, node) for node in sorted(bindings, key=start_of)]


def since_last_sure(bindings: list[At]) -> list[At]:
    """Return the last binding that is in no branch, and those after it. All, if there is none."""
    sure = [index for index, binding in enumerate(bindings) if binding.always_runs]
    return bindings[max(sure, default=0) :]


def _precedes(binding: At, use: At, sources: list[Source]) -> bool:
    if binding.source is not use.source:
        return sources.index(binding.source) < sources.index(use.source)
    statement = binding.source.scopes.statement_of(binding.node)
    if is_compound(statement):  # such as `for`, which binds its target before its block runs
        return start_of(binding.node) <= start_of(use.node)
    return end_of(statement) <= start_of(use.node)
