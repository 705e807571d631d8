"""A gradient that shrinks on its way from the output to the input."""

from collections.abc import Iterator

from keras import activations

from workbench.capture.origins import layer_location
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.debug.worker.edits import set_on_layers
from workbench.questions.debug.worker.learning import layers
from workbench.questions.debug.worker.learning.evidence import Experiment, TrainedCopy
from workbench.questions.debug.worker.learning.training import Intervention
from workbench.results.finding_kinds import FindingKind
from workbench.worker.editing.model import Edits

VANISHING_GRADIENT = FindingKind(
    "vanishing_gradient", "a vanishing gradient", quiz_answer="the gradient"
)

_VANISHED = 2e-3  # of the gradient at the last layer
_SATURATING = (activations.sigmoid, activations.tanh, activations.softmax, activations.hard_sigmoid)


@TrainedCopy.rule(order=20, topic="dead units and vanishing gradients")
def vanishing_gradient(seen: TrainedCopy) -> Iterator[Hypothesis]:
    norms = seen.gradients
    if len(norms) < 3 or seen.trainer.as_written().learns_well():
        return
    first, *_, last = norms
    vanished = [name for name, norm in norms.items() if norm < _VANISHED * norms[last]]
    if first not in vanished:
        return
    model = seen.setup.model
    name = vanished[-1]
    layer = {each.name: each for each in all_layers(model)}.get(name)
    if layer is None:
        return
    where = layer_location(layer, seen.origins)
    message = (
        f"The gradient shrinks from {norms[last]:.2g} at `{last}` to {norms[name]:.2g} at"
        f" `{name}`{in_brackets(where)}"
    )
    if name != first:
        message += f", and to {norms[first]:.2g} at `{first}`"
    saturating = layers.hidden_layers_with(model, _SATURATING)
    if saturating:
        words = "relu and he_normal"
        activation = saturating[0].activation.__name__
        advice = f"Use relu in the place of {activation}, or add skip connections."
    else:
        words = "he_normal"
        advice = "Draw the kernels larger."

    def change(copy: ModelLike) -> None:
        layers.replace_activations(copy, _SATURATING, "relu")
        layers.reinitialize(copy, seen.trainer.data.training[0], layers.layers_with_kernels(copy))

    def edit(edits: Edits) -> None:
        set_on_layers(edits, saturating, "activation", "relu")
        layers.write_initializers(edits, layers.layers_with_kernels(model))

    experiment = Experiment(Intervention(words, change), edit, criterion="stall")
    yield hypothesis(VANISHING_GRADIENT, name, where, f"{message}. {advice}", experiment)
