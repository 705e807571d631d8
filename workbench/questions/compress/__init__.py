"""Which small and quick form of the model should be shipped?"""

from workbench.questions.compress.record import Compression, Variant
from workbench.results.registry import register, register_view

register("compression", Compression, f"{__name__}.view:VIEW")
register_view(Variant, f"{__name__}.view:VARIANT_VIEW")
