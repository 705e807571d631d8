"""The knobs that edit a script's calls of Keras, and those that act on the training step."""

from workbench.config import Config, changed
from workbench.config.knobs import knobs_with
from workbench.config.traits import Trait

ON_CALLS = knobs_with(Trait.ON_CALLS)
NEEDS_A_SCRIPT = "it edits a script's calls, and live objects have none; use Workbench.from_script"
OUTSIDE_THE_STEP = "it changes calls outside the training step; time it with timeline(config=...)"


def on_calls(config: Config) -> Config:
    """Return only the knobs that ask for an edit of calls."""
    return Config(**{name: getattr(config, name) or None for name in ON_CALLS})


def on_the_step(config: Config) -> Config:
    return changed(config, **dict.fromkeys(ON_CALLS))
