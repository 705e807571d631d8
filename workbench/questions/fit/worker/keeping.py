"""Put what a training has changed into the snapshot of a script or of functions."""

from workbench.capture import changes
from workbench.capture.live import restore_trainable, with_model
from workbench.capture.state import load_state
from workbench.capture.training_objects import CALLBACKS, DATA, TrainingObjects
from workbench.protocol.job import Job
from workbench.questions.fit.calls import KeepTraining, Kept
from workbench.worker import devices
from workbench.worker.knobs import model_values


@KeepTraining.handler
def keep_training(job: Job[Kept], call: KeepTraining) -> Kept:
    workload = job.workload
    objects = TrainingObjects(workload.folder)
    devices.choose_gpus(workload.description.settings)
    devices.apply_globals(workload.description.settings)
    model = restore_trainable(workload, objects)
    problems = load_state(model, call.state) if call.state else []
    if not workload.from_functions:
        objects.restore(DATA, CALLBACKS)
        problems += changes.apply(call.changes, objects.known)
        objects.store()
    return Kept(with_model(workload, model, model_values(model)), problems)
