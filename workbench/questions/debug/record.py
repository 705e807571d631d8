"""`debug` shares its record with `diagnose`: a `Diagnosis` of the kind "debug", with `watched` and `memory` set."""

from workbench.questions.diagnose.record import Diagnosis, MemoryTrend, Watched

__all__ = ["Diagnosis", "MemoryTrend", "Watched"]
