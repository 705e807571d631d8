"""What can be done with an answer: the settings that it suggests, and the widgets under it."""

import contextlib
import io
import threading
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.config import Config
from workbench.panel.elements import FULL_WIDTH, button, dropdown, errors_shown_in, note, warning
from workbench.questions.capacity.record import Capacity
from workbench.questions.compress.record import Compression, has_file
from workbench.questions.compress.view import title as variant_title
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.placement.record import Placement
from workbench.questions.profile.tensorboard import frame_if_remote
from workbench.questions.tune.record import Tuning
from workbench.results.answer import Answer
from workbench.results.files import unused_name
from workbench.session import Session
from workbench.views.pages import render


def suggested_configs(answer: Answer) -> list[Config | None]:
    if isinstance(answer, Diagnosis):
        return [finding.fix for finding in answer.findings]
    if isinstance(answer, Tuning) and answer.best:
        return [answer.best.config]
    if isinstance(answer, Capacity) and answer.config != answer.examined:
        return [answer.config]
    if isinstance(answer, Placement):
        return [answer.suggestion]
    return []


def tensorboard_widgets(session: Session, logdir: Path) -> list[Any]:
    link = widgets.HTML()
    inline = widgets.Output(layout=FULL_WIDTH)

    def serve() -> None:
        link.value = note("Starting TensorBoard…")
        with errors_shown_in(link):
            address = session.tensorboard(logdir)
            frame = frame_if_remote(address)
            link.value = "" if frame else render("link", address)
            inline.outputs = ()
            if frame:
                inline.append_display_data(frame)

    def start() -> None:
        threading.Thread(target=serve, daemon=True).start()

    return [button("Open in TensorBoard", start, "On loopback"), link, inline]


def save_widgets(session: Session, compression: Compression) -> list[Any]:
    if not any(variant.status == "ok" for variant in compression.variants):
        return []
    if session.mismatch(compression):
        return _cannot_save("These variants are not of the model as it is now.")
    made = [variant.name for variant in compression.variants if has_file(variant)]
    if not made:
        return _cannot_save("Results files hold no models.")
    best = compression.recommended
    notice = widgets.HTML(layout=FULL_WIDTH)
    picker = dropdown(
        "Variant",
        options=[(variant_title(name), name) for name in made],
        value=best.name if best else made[0],
    )

    def save() -> None:
        variant = compression[picker.value]
        with errors_shown_in(notice), contextlib.redirect_stdout(io.StringIO()):
            path = variant.save(unused_name(variant.name))
            notice.value = render("lines", f"Wrote {path}. To run it:", variant.code(path))

    return [picker, button("Save", save, "Write it beside the notebook"), notice]


def _cannot_save(reason: str) -> list[Any]:
    return [widgets.HTML(warning(f"{reason} To save a variant, press Compress again."))]
