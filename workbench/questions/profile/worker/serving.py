"""Serve TensorBoard from a worker, so that it ends with the kernel."""

import secrets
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
    # Every user of the machine can reach the port, so it answers only below a path that no command
    # line or file shows.
    secret = secrets.token_urlsafe()
    board.configure(
        logdir=str(call.logdir),
        host="127.0.0.1",
        port=0,
        path_prefix=f"/{secret}",
        load_fast="false",
    )
    job.send(f"{board.launch()}#profile")
    job.wait_until_ended()
