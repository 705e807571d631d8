"""What all views share: palette, wording, tables, pages and reports.

They are made from records alone.
"""

from workbench.results.first_look import FirstLook
from workbench.results.registry import register_view
from workbench.results.results_file import Results
from workbench.results.trial import Trial

register_view(Results, f"{__name__}.shared_records:RESULTS_VIEW")
register_view(Trial, f"{__name__}.shared_records:TRIAL_VIEW")
register_view(FirstLook, f"{__name__}.first_look:VIEW")
