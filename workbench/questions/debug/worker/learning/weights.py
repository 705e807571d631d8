"""`untrained_weights`: variables that the step uses, and that no update reaches."""

import ast
from collections.abc import Iterator
from typing import Any

from workbench.capture.origins import Origins, definition, layer_location, line_of
from workbench.capture.reading import argument, callee
from workbench.capture.state import listed
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.questions.debug.worker.edits import NoEdit, before_compile, source_of
from workbench.questions.debug.worker.findings import in_brackets
from workbench.questions.debug.worker.learning.look import Look
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy
from workbench.results.plurals import counted
from workbench.worker.editing.expressions import constructor
from workbench.worker.editing.model import Edits


def suspicions(look: Look, origins: Origins, batch: Any) -> Iterator[Suspicion]:
    """Only for Keras's own step, since another chooses its variables itself."""
    model = look.model
    if not look.is_keras_step:
        return
    if untracked := _untracked(look):
        yield _of_untracked(look, origins, untracked, batch)
    if model.weights and not model.trainable_weights:
        where = line_of(*origins.compile[-1:], origins.fit)
        evidence = (
            f"No weight of `{model.name}`{in_brackets(where)} is trainable, so training changes"
            " nothing."
        )
        remedy = Remedy("all layers trainable", lambda copy, _: _unfreeze(copy))
        advice = "Freeze only the part that is to stay, before you compile."
        yield Suspicion(
            "untrained_weights",
            model.name,
            where,
            evidence,
            advice,
            _write_unfreezing,
            remedy,
            "nothing",
            True,
        )
    elif origins.trained and (stale := _of_stale_step(model, origins)):
        yield stale


def _untracked(look: Look) -> list[tuple[Any, Any]]:
    """Each with the layer that reads it."""
    own, forward = {id(variable.value) for variable in look.model.variables}, set(look.forward)
    inside = {id(outer): inner for outer, inner in look.graph.captures}
    found = []
    for variable in look.variables:
        readers = [
            op
            for op in getattr(inside.get(id(variable.handle)), "consumers", list)()
            if op in forward
        ]
        could_learn = variable.trainable and variable.dtype.is_floating and id(variable) not in own
        if readers and could_learn and not any(op.type.startswith("Assign") for op in readers):
            found.append((variable, look.layers[readers[0]]))
    return found


def _of_untracked(
    look: Look, origins: Origins, untracked: list[tuple[Any, Any]], batch: Any
) -> Suspicion:
    layer, count = untracked[0][1], sum(variable.shape.num_elements() for variable, _ in untracked)
    is_tracked = layer in keras_private.all_layers(look.model)
    name, where = type(layer).__name__ if is_tracked else layer.name, layer_location(layer, origins)
    if is_tracked:
        cause = "in a tf.Variable, which Keras 3 does not track"
        advice, words = "Make them with add_weight or keras.Variable.", "them tracked"
    else:
        cause = "and the model calls it without holding it"
        advice, words = "Make it an attribute of the layer that calls it.", "the layer tracked"
    weights = counted(count, "weight")
    evidence = (
        f"`{name}`{in_brackets(where)} has {weights} {cause}, so they are neither trained nor"
        " saved."
    )

    def track(copy: Any, _: object) -> None:
        keras_private.track(copy, [variable for variable, _ in _untracked(Look(copy, batch, []))])
        keras_private.renew_optimizer(copy)

    def edit(edits: Edits) -> None:
        for cls in dict.fromkeys(type(reader) for _, reader in untracked):
            _write_tracking(edits, cls)

    remedy = Remedy(words, track, is_the_edit=False)
    return Suspicion(
        "untrained_weights",
        name,
        where,
        evidence,
        advice,
        edit if is_tracked else None,
        remedy,
        "loss",
        is_tracked,
    )


def _write_tracking(edits: Edits, cls: type) -> None:
    """Make each `tf.Variable` in the layer's class a `keras.Variable`, which takes the same arguments."""
    file, line = definition(getattr(cls, "call", None)) or ("", 0)
    source = source_of(edits.program, file)
    classes = (
        [node for node in source.statements_around((line, 999)) if isinstance(node, ast.ClassDef)]
        if source
        else []
    )
    calls = [node for each in classes[-1:] for node in ast.walk(each) if isinstance(node, ast.Call)]
    made = [
        call
        for call in calls
        if callee(call) == "Variable" and "keras" not in ast.unparse(call.func)
    ]
    if not (source and made):
        raise NoEdit(f"the class `{cls.__name__}` does not make those variables itself")
    for call in made:
        source.replace(call.func, f"{edits.program.module('keras', source)}.Variable")
        if value := argument(call, "initial_value", None):
            source.rewrite_argument(call, value, [f"initializer={source.text(value)}"])


def _write_unfreezing(edits: Edits) -> None:
    source, compiling, model = before_compile(edits)
    block = source.scopes.places(compiling)[-1].block
    earlier = block[: block.index(compiling)]
    if earlier and ast.unparse(earlier[-1]) == f"{model}.trainable = False":
        source.replace_block(earlier[-1], earlier[-1], f"{model}.trainable = True")
    else:
        source.insert_before(compiling, [f"{model}.trainable = True"])


def _write_new_optimizer(edits: Edits) -> None:
    """This does what a new `compile` would, and needs none of its arguments again."""
    program, own = edits.program, edits.model.optimizer
    if not type(own).__module__.startswith("keras.") or hasattr(own, "inner_optimizer"):
        raise NoEdit("the call that makes your optimizer cannot be written anew")
    program.before_fit(f"{program.model}.optimizer = {constructor(own, program.module('keras'))}")
    edits.step_is_stale = True


def _unfreeze(model: ModelLike) -> None:
    model.trainable = True
    keras_private.renew_optimizer(model)


def _of_stale_step(model: ModelLike, origins: Origins) -> Suspicion | None:
    """Keras keeps the step that it has traced until `compile` is called again, and with it the old variables."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    trained = (
        {id(each) for each in keras_private.optimized_variables(optimizer)}
        if optimizer.built
        else None
    )
    if trained is None or model.run_eagerly or trained == set(map(id, model.trainable_weights)):
        return None
    idle = [each.path for each in model.trainable_weights if id(each) not in trained]
    moving = [each.path for each in model.non_trainable_weights if id(each) in trained]
    where, flags = line_of(origins.fit), [id(each) in trained for each in model.weights]
    what = f"{listed(idle)} will not learn" if idle else f"{listed(moving)} will go on learning"
    evidence = (
        f"`trainable` has changed since the model last trained, and fit{in_brackets(where)} keeps"
        f" its old step: {what}."
    )

    def as_before(copy: Any, _: object) -> None:
        copy.trainable = True
        for variable, learns in zip(copy.weights, flags, strict=True):
            variable.trainable = learns

    return Suspicion(
        "untrained_weights",
        (idle or moving)[0].split("/")[-2] if "/" in (idle or moving)[0] else model.name,
        where,
        evidence,
        "Give it a new optimizer and a new step, as another call of compile does.",
        _write_new_optimizer,
        Remedy("a new optimizer", lambda copy, _: keras_private.renew_optimizer(copy)),
        "nothing",
        is_plain=True,
        as_written=Remedy(of_model=as_before),
    )
