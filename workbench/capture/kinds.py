"""The kinds of training code, and what each cannot do. docs/your-model.md has the same as a table."""

from dataclasses import dataclass, field

from workbench.config import Config
from workbench.config.replication import IN_PROCESSES
from workbench.errors import WorkloadError


@dataclass(frozen=True)
class Kind:
    has_fit: bool = True  # else the user's own loop takes the steps
    lacks: dict[str, str] = field(default_factory=dict)  # a knob, a question or "clusters" -> why

    def require(self, question: str) -> None:
        if reason := self.lacks.get(question):
            raise WorkloadError(f"{question} is not available for this code: {reason}.")

    def refusal(self, config: Config) -> str | None:
        """Why no worker can start under this Config. Any other knob that is lacking is only ignored."""
        return self.lacks.get("clusters") if config.strategy in IN_PROCESSES else None


def _each(names: str, reason: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


KERAS_3 = Kind()
KERAS_2 = Kind(
    lacks=_each("optimizer learning_rate accumulate initializer", "set it in your Keras 2 code")
    | _each("recompute precompute trim_padding pins placement", "it rewrites the layers of Keras 3 alone")
    | _each("clusters redundancy coding scale", "Keras 2 runs on one device, or mirrored")
    | _each("debug fit compress", "it needs a model of Keras 3")
)
LOOP = Kind(
    has_fit=False,
    lacks=_each("strategy replicas redundancy coding clusters scale", "a loop must be rewritten for a strategy")
    | _each("optimizer learning_rate accumulate initializer", "your loop sets this itself")
    | _each("recompute precompute trim_padding pins placement", "it needs one model that trains by fit")
    | _each("validation_batch_size", "a loop's validation is not taken")
    | _each("fit compress", "only your loop knows how to train and to evaluate"),
)
