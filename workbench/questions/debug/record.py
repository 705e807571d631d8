"""`debug` shares its record with `diagnose`: a `Diagnosis` of the kind "debug", with fields of its own."""

from workbench.questions.diagnose.record import Diagnosis, Learning, MemoryTrend, Watched

__all__ = ["Diagnosis", "Learning", "MemoryTrend", "Watched"]
