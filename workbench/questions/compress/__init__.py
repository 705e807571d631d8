"""Which small and quick form of the model should be shipped?"""

from workbench.questions.compress.record import Compression, Variant
from workbench.results.registry import RecordView, register, register_view


def _view() -> RecordView:
    from workbench.questions.compress.view import VIEW

    return VIEW


def _variant_view() -> RecordView:
    from workbench.questions.compress.view import VariantView

    return VariantView()


register("compression", Compression, _view)
register_view(Variant, _variant_view)
