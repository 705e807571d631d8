"""What takes the memory, and what is the largest batch that fits?"""

from workbench.questions.capacity.record import Capacity
from workbench.results.registry import register

register("capacity", Capacity, f"{__name__}.view:VIEW")
