"""CUDA's errors that mean, or can mean, a full GPU, though they are no ResourceExhaustedError."""

import re

from workbench.protocol.messages import Failure

ADVICE = "Run capacity, or try a smaller batch_size."
_SURELY = re.compile(
    r"cudaSetDevice\(\).*out of memory|CUDA_ERROR_OUT_OF_MEMORY|Dst tensor is not initialized"
)
_PERHAPS = re.compile(
    r"Failed to initialize BLAS|No algorithm worked!|Failed to load in-memory CUBIN"
)


def full_gpu(text: str, details: str = "") -> Failure | None:
    """Return the failure, if this error or a crashed worker's last line tells of a full GPU."""
    if found := _SURELY.search(text):
        message = f'Out of memory on the GPU ("{found[0]}"). {ADVICE}'
    elif found := _PERHAPS.search(text):
        message = (
            f'Probably out of memory on the GPU ("{found[0]}"). {ADVICE} If a tiny batch fails too,'
            " CUDA does not suit the driver or the GPU: run `workbench doctor`."
        )
    else:
        return None
    return Failure("out_of_memory", message, details=details, on_gpu=True)


def blaming(failure: Failure, gpu_holder: str) -> Failure:
    """Return the failure, with whoever holds the GPU as its cause and not the batch size."""
    if failure.on_gpu and gpu_holder:
        return failure.with_message(f"Out of memory on the GPU. {gpu_holder}")
    return failure
