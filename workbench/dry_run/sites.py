"""`SiteWatcher`: note what each site calls `fit`, `evaluate` or `predict` with, and run the call.

Keras's pipeline takes about 80 ms for each call. So after a site's first calls, the method for one
batch stands in where it can, and a short run gets through many more of the script's rounds.
"""

import inspect
import logging
import traceback
from typing import Any

from workbench.capture.origins import Site, is_users
from workbench.capture.watching import users_stack
from workbench.dry_run.keras_calls import KerasCall
from workbench.dry_run.record import CallSite, DryRunPlan

_CALLS_AS_WRITTEN = 6  # at each site
_logger = logging.getLogger(__name__)


class SiteWatcher:
    def __init__(self, sites: dict[Site, CallSite], plan: DryRunPlan) -> None:
        self.calls = 0
        self.one_step_calls = 0
        self._sites = sites
        self._plan = plan
        self._last_calls: dict[Site, int] = {}  # the value of `calls` after each site's last one

    def note(self, call: KerasCall) -> CallSite | None:
        """Return the facts of the call's site, or None if a library made the call."""
        self.calls += 1
        self.one_step_calls += call.is_one_step
        if not _is_called_by_user():
            return None
        site = users_stack()[-1]
        self._last_calls[site] = self.calls
        if site not in self._sites:
            self._sites[site] = CallSite(
                call.kind,
                call.parameters,
                call.first_input,
                call.conversions,
                call.resets_metrics_on_batch,
            )
        facts = self._sites[site]
        facts.one_batch_calls += call.is_one_batch
        facts.rows[call.rows] += 1
        facts.shows_progress |= bool(call.given.get("verbose", "auto"))
        facts.against_direct_call = facts.against_direct_call or _against_direct_call(call, facts)
        is_survey = self._plan.studies_calls and self._plan.cuts is None
        if is_survey and call.kind != "fit":
            _study_batch_size(call, facts)
        facts.is_ever_on_more |= not call.is_one_batch
        facts.batch_sizes.add(call.given.get("batch_size"))
        return facts

    def note_cut(self, calls_before: int) -> None:
        """Note that a loop was cut, which began when `calls` had this value."""
        for site, last_call in self._last_calls.items():
            self._sites[site].is_in_cut_loop |= last_call > calls_before

    def run(self, call: KerasCall, facts: CallSite | None) -> Any:
        if facts is None or facts.against_direct_call or not call.is_one_batch:
            return call.run()
        is_logged_alike = facts.resets_metrics or call.kind != "evaluate"
        if facts.one_batch_calls > _CALLS_AS_WRITTEN and is_logged_alike:
            try:
                return call.run_directly()
            except Exception as error:
                # It fails while it is traced, so nothing has changed. The user's call decides.
                _logger.warning("A call failed without Keras's pipeline.", exc_info=True)
                name = type(error).__name__
                facts.against_direct_call = f"without Keras's pipeline it fails with {name}"
        if call.kind == "fit":
            # The order within a batch only moves the rounding, which a training would magnify.
            return call.run(shuffle=False)
        return call.run()


def _against_direct_call(call: KerasCall, facts: CallSite) -> str:
    if (call.kind, call.first_input, call.conversions) != (
        facts.kind,
        facts.first_input,
        facts.conversions,
    ):
        return "it gets data of several kinds"
    return call.against_direct_call()


def _study_batch_size(call: KerasCall, facts: CallSite) -> None:
    facts.against_larger_batch = facts.against_larger_batch or call.against_larger_batch()
    if call.is_one_batch:
        return
    if not (facts.against_larger_batch or facts.is_ever_on_more):
        facts.against_larger_batch = call.try_larger_batch()


def _is_called_by_user() -> bool:
    """Return whether the first frame outside this package is the user's."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not str(frame.f_globals.get("__name__")).startswith("workbench."):
            return is_users(frame.f_code.co_filename)
    return False
