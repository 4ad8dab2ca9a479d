"""Settings of the whole process. Programs make them at their start; the library never does."""

import os
import warnings

from input_pipeline.io import files
from lit_jax.runtime.allocator import keep_freed_memory

GPU_MEMORY_FRACTION = "0.9"  # JAX's own is 0.75. The rest is for CUDA's context, NCCL and the compiled programs.
FATAL = 3  # among the levels of XLA's log


def prepare_process(several_hosts: bool = False) -> None:
    """Sets up the allocator, JAX's part of a GPU's memory, timeouts, the compile cache and logs, unless the user has.

    Call it before JAX first uses a device. It starts no backend, so hosts can still connect afterwards.
    """
    keep_freed_memory()
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name, which JAX refuses beside the newer
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", GPU_MEMORY_FRACTION)
    # Otherwise TensorStore, which carries checkpoints to buckets, waits for ever on a request that hangs.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "256")
    import jax
    import jaxlib.utils

    # XLA logs a slow compilation as an error, and raises real ones anyway. Only its log tells which host hangs, though.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1" and not several_hosts:  # JAX sets 1
        jaxlib.utils.absl_set_min_log_level(FATAL)
    # After a full disk or a kill. JAX then compiles as it would without a cache.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder("xla")))
