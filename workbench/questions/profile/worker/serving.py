"""Serve TensorBoard from a worker, so that it ends with the kernel."""

from typing import NoReturn

from workbench.compat import optional, tensorboard_private
from workbench.protocol.job import Job
from workbench.questions.profile.calls import ServeTensorBoard


@ServeTensorBoard.handler
def serve_tensorboard(job: Job[str], call: ServeTensorBoard) -> NoReturn:
    optional.check_profile_plugin()
    tensorboard_private.provide_pkg_resources()
    from tensorboard import program

    board = program.TensorBoard()
    board.configure(logdir=str(call.logdir), host="127.0.0.1", port=0, load_fast="false")
    job.send(f"{board.launch()}#profile")
    job.wait_until_ended()
