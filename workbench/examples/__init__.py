"""Three workloads on real data, as a beginner would write them.

Each is a plain script that runs by itself.
"""

from pathlib import Path

from workbench.bench import Workbench
from workbench.bundle import bundled
from workbench.config.values import one_of, read_argument

_NAMES = one_of({"images": (), "text": (), "table": ()})


def example(name: str) -> Workbench:
    """Make a Workbench on one of the bundled example scripts.

    Args:
        name: "images" (Fashion-MNIST), "text" (SMS spam) or "table" (census income).

    Returns:
        A `Workbench`.

    Raises:
        ValueError: For any other name.

    Example:
        ```python
        bench = wb.example("table")
        ```
    """
    script = Path(__file__).with_name(f"{read_argument('name', _NAMES, name)}.py")
    return Workbench.from_script(script, args=[str(bundled("data"))])
