"""What all views share: palette, wording, tables, pages and reports. They are made from records alone."""

from workbench.results.registry import RecordView, register_view
from workbench.results.results_file import Results
from workbench.results.trial import Trial


def _results_view() -> RecordView:
    from workbench.views.shared_records import ResultsView

    return ResultsView()


def _trial_view() -> RecordView:
    from workbench.views.shared_records import TrialView

    return TrialView()


register_view(Results, _results_view)
register_view(Trial, _trial_view)
