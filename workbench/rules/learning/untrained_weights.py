"""Variables that the step uses, and that no update reaches."""

import ast
from collections.abc import Iterator
from typing import Any

from workbench.capture.origins import definition, layer_location, line_of
from workbench.capture.reading import argument, callee
from workbench.capture.state import listed
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.compat.libraries import inner_optimizer, is_from_keras
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.debug.worker.edits import NoEdit, before_compile, source_of
from workbench.questions.debug.worker.learning.evidence import Experiment, ModelGraph, NotExamined
from workbench.questions.debug.worker.learning.trace import StepTrace
from workbench.questions.debug.worker.learning.training import Intervention
from workbench.results.finding_kinds import FindingKind
from workbench.results.plurals import counted
from workbench.worker.editing.expressions import constructor
from workbench.worker.editing.model import Edits
from workbench.worker.source_lines import compile_line

UNTRAINED_WEIGHTS = FindingKind(
    "untrained_weights", "weights that never train", quiz_answer="the gradient"
)


@ModelGraph.rule(order=10, topic="which weights train")
def untrained_weights(seen: ModelGraph) -> Iterator[Hypothesis]:
    if not seen.trace.is_keras_step:
        raise NotExamined("your step chooses them")
    model = seen.trace.model
    yield from _untracked(seen)
    if model.weights and not model.trainable_weights:
        yield _all_frozen(seen)
    elif seen.origins.trained:
        yield from _stale_step(seen)


def _untracked(seen: ModelGraph) -> Iterator[Hypothesis]:
    variables, readers = _untracked_variables(seen.trace)
    if not variables:
        return
    layer = readers[0]

    def track(copy: ModelLike) -> None:
        of_copy, _ = _untracked_variables(StepTrace(copy, seen.training.batches[0], []))
        keras_private.track(copy, of_copy)
        keras_private.renew_optimizer(copy)

    def edit(edits: Edits) -> None:
        for cls in dict.fromkeys(map(type, readers)):
            _write_tracking(edits, cls)

    if layer in keras_private.all_layers(seen.trace.model):
        name = type(layer).__name__
        cause = "in a tf.Variable, which Keras 3 does not track"
        advice = "Make them with add_weight or keras.Variable."
        change = Intervention("them tracked", track, equals_the_edit=False)
        experiment = Experiment(change, edit, "score or loss", is_certain=True)
    else:
        name = layer.name
        cause = "and the model calls it without holding it"
        advice = "Make it an attribute of the layer that calls it."
        experiment = Experiment(Intervention("the layer tracked", track), criterion="score or loss")
    where = layer_location(layer, seen.origins)
    weights = counted(sum(each.shape.num_elements() for each in variables), "weight")
    message = (
        f"`{name}`{in_brackets(where)} has {weights} {cause}, so they are neither trained nor"
        f" saved. {advice}"
    )
    yield hypothesis(UNTRAINED_WEIGHTS, name, where, message, experiment)


def _untracked_variables(trace: StepTrace) -> tuple[list[Any], list[Any]]:
    """Return the trainable variables that the model reads but lacks, and the layers that read."""
    tracked = {id(variable.value) for variable in trace.model.variables}
    forward = set(trace.forward)
    placeholders = {id(outer): inner for outer, inner in trace.graph.captures}
    variables = []
    layers = []
    for variable in trace.variables:
        could_learn = variable.trainable and variable.dtype.is_floating
        placeholder = placeholders.get(id(variable.handle))
        if not could_learn or id(variable) in tracked or placeholder is None:
            continue
        uses = [op for op in placeholder.consumers() if op in forward]
        # A variable that the layer assigns to is its state, and no weight.
        if uses and not any(op.type.startswith("Assign") for op in uses):
            variables.append(variable)
            layers.append(trace.layers[uses[0]])
    return variables, layers


def _write_tracking(edits: Edits, cls: type) -> None:
    """Make each `tf.Variable` in the layer's class a `keras.Variable`."""
    file, line = definition(getattr(cls, "call", None)) or ("", 0)
    source = source_of(edits.program, file)
    around = source.statements_around((line, 999)) if source else []
    classes = [node for node in around if isinstance(node, ast.ClassDef)]
    calls = [node for each in classes[-1:] for node in ast.walk(each) if isinstance(node, ast.Call)]
    calls = [
        call
        for call in calls
        if callee(call) == "Variable" and "keras" not in ast.unparse(call.func)
    ]
    if not (source and calls):
        raise NoEdit(f"the class `{cls.__name__}` does not make those variables itself")
    for call in calls:
        source.replace(call.func, f"{edits.program.module('keras', source)}.Variable")
        if value := argument(call, "initial_value", None):  # the one argument with another name
            source.rewrite_argument(call, value, [f"initializer={source.text(value)}"])


def _all_frozen(seen: ModelGraph) -> Hypothesis:
    name = seen.trace.model.name
    where = compile_line(seen.origins)
    message = (
        f"No weight of `{name}`{in_brackets(where)} is trainable, so training changes nothing."
        " Freeze only the part that is to stay, before you compile."
    )
    change = Intervention("all layers trainable", _unfreeze)
    experiment = Experiment(change, _write_unfreezing, "nothing", is_certain=True)
    return hypothesis(UNTRAINED_WEIGHTS, name, where, message, experiment)


def _unfreeze(model: ModelLike) -> None:
    model.trainable = True
    keras_private.renew_optimizer(model)


def _write_unfreezing(edits: Edits) -> None:
    source, compiling, model = before_compile(edits)
    block = source.scopes.places(compiling)[-1].block
    earlier = block[: block.index(compiling)]
    if earlier and ast.unparse(earlier[-1]) == f"{model}.trainable = False":
        source.replace_block(earlier[-1], earlier[-1], f"{model}.trainable = True")
    else:
        source.insert_before(compiling, [f"{model}.trainable = True"])


def _stale_step(seen: ModelGraph) -> Iterator[Hypothesis]:
    """Keras keeps a traced step, and with it the variables that train, until the next `compile`."""
    model = seen.trace.model
    optimizer = inner_optimizer(model.optimizer)
    if not optimizer.built or model.run_eagerly:
        return
    trained = set(map(id, keras_private.optimized_variables(optimizer)))
    idle = [each.path for each in model.trainable_weights if id(each) not in trained]
    moving = [each.path for each in model.non_trainable_weights if id(each) in trained]
    paths = idle or moving
    if not paths:
        return
    outcome = "will not learn" if idle else "will go on learning"
    where = line_of(seen.origins.fit)
    message = (
        f"`trainable` has changed since the model last trained, and fit{in_brackets(where)} keeps"
        f" its old step: {listed(paths)} {outcome}. Give it a new optimizer and a new step, as"
        " another call of compile does."
    )

    def as_before(copy: ModelLike) -> None:
        copy.trainable = True
        for variable, original in zip(copy.weights, model.weights, strict=True):
            variable.trainable = id(original) in trained

    experiment = Experiment(
        Intervention("a new optimizer", keras_private.renew_optimizer),
        _write_new_optimizer,
        criterion="nothing",
        is_certain=True,
        control=Intervention(of_model=as_before),
    )
    layer_name = paths[0].split("/")[-2] if "/" in paths[0] else model.name
    yield hypothesis(UNTRAINED_WEIGHTS, layer_name, where, message, experiment)


def _write_new_optimizer(edits: Edits) -> None:
    """Do what a new `compile` would, without needing its arguments again."""
    program = edits.program
    optimizer = edits.model.optimizer
    if not is_from_keras(type(optimizer)) or inner_optimizer(optimizer) is not optimizer:
        raise NoEdit("the call that makes your optimizer cannot be written anew")
    program.before_fit(
        f"{program.model}.optimizer = {constructor(optimizer, program.module('keras'))}"
    )
    edits.step_is_stale = True
