"""Settings of the whole process. Programs make them at their start; the library never does."""

import os

from input_pipeline.io import files
from lit_jax.runtime.allocator import keep_freed_memory

GPU_MEMORY_SHARE = "0.9"  # JAX's own is 0.75. The rest is for CUDA's context, NCCL and the compiled programs.


def prepare_process() -> None:
    """Sets up the allocator, JAX's share of a GPU's memory, timeouts and the compile cache, unless the user has.

    Call it before JAX first uses a device. It starts no backend, so hosts can still connect afterwards.
    """
    keep_freed_memory()
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name, which JAX refuses beside the newer
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", GPU_MEMORY_SHARE)
    # Otherwise TensorStore, which carries checkpoints to buckets, waits for ever on a request that hangs.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "256")
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder("xla")))
