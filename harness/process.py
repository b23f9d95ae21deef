"""Setting up a process that will run cells. This comes before torch is imported."""

import gc
import os
import sys

from torchconform.reports.errors import UsageError

_ENVIRONMENT = {
    # These caches are not keyed by a subclass's source, and would go on running its old __torch_dispatch__.
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO": "0",
    "TORCH_CACHING_PRECOMPILE": "0",
    # Thread pools do not survive a fork, and one thread gives the same numbers on any number of workers.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Nor does CUDA, which the default check for a GPU starts.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCH_LOGS": "graph_breaks,recompiles",
}


def prepare_process() -> None:
    """Set the environment, import torch, and make the current directory importable."""
    if not __debug__:
        raise UsageError("the cases are made of assertions, which python -O removes: unset PYTHONOPTIMIZE")
    if not hasattr(os, "fork"):
        raise UsageError("cells are isolated with fork, which this system lacks: use Linux or WSL")
    os.environ.update(_ENVIRONMENT)
    # Importing makes many objects and frees few, so collecting often only costs time.
    gc.set_threshold(200_000, 10, 10)
    try:
        import torch  # noqa: F401
    except Exception as error:
        raise UsageError(f"torch does not import: {type(error).__name__}: {error}") from error
    sys.path.insert(0, os.getcwd())
