"""The entry point that serves TensorBoard. As a worker, it ends with the kernel."""

import signal

from workbench.worker.job import Job, entry


@entry
def main(job: Job, logdir: str) -> None:
    from tensorboard import program

    board = program.TensorBoard()
    board.configure(logdir=logdir, host="127.0.0.1", port=0, load_fast="false")
    job.send(f"{board.launch()}#profile")
    while True:
        signal.pause()
