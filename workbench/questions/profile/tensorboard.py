"""TensorBoard on a folder of traces, on loopback."""

import threading
from pathlib import Path

from workbench.config import Config
from workbench.measure.context import Failed, Probe
from workbench.measure.options import Question


class Boards:
    """One TensorBoard for each folder, until `close`."""

    def __init__(self) -> None:
        self._running: dict[Path, tuple[Probe, str]] = {}
        self._lock = threading.Lock()

    def address(self, question: Question, logdir: Path) -> str:
        if not any(logdir.glob("plugins/profile/*/*.xplane.pb")):
            raise ValueError(f"There is no trace in {logdir}. Run profile first.")
        with self._lock:
            if logdir in self._running and not self._running[logdir][0].worker.is_alive():
                self._running.pop(logdir)[0].worker.close()
            if logdir not in self._running:
                probe = Probe(question, "questions.profile.worker.serving", Config(), {"logdir": str(logdir)})
                try:
                    self._running[logdir] = probe, probe.receive()
                except Failed as failed:
                    raise OSError(f"TensorBoard did not start. {failed}") from None
            return self._running[logdir][1]

    def close(self) -> None:
        with self._lock:
            while self._running:
                self._running.popitem()[1][0].worker.close()
