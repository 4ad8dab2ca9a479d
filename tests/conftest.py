import logging
import os
import tempfile
from pathlib import Path

os.environ.update(JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", "cpu"), NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="true")

import jax
import pytest

from tests import toys
from tests.bucket import bucket  # noqa: F401

jax.config.update("jax_num_cpu_devices", 8)
# Many tests, and the processes that they start, compile the same small programs.
_cache = tempfile.TemporaryDirectory(prefix="lit_jax_tests_")
os.environ.update(JAX_COMPILATION_CACHE_DIR=_cache.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.2")
os.environ["LIT_JAX_CACHE"] = _cache.name
jax.config.update("jax_compilation_cache_dir", _cache.name)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_configure(config):
    """Tiny models spend their time in the compiler, which is five times as quick when it does not optimise."""
    if "slow" not in config.option.markexpr.replace("not slow", ""):
        flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
        flags += " --xla_cpu_use_fusion_emitters=false" * jax.__version__.startswith("0.10.")  # unknown flags are fatal
        os.environ.setdefault("XLA_FLAGS", flags)


@pytest.fixture(autouse=True)
def ordinary_logging():
    """Undoes what the command line does to the loggers."""
    yield
    for logger in map(logging.getLogger, ("lit_jax", "input_pipeline")):
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A table of 32 images with two captions each, class folders, and a tiny model that stands in as pretrained."""
    return toys.Toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def real_data():
    if "LIT_JAX_TEST_DATA" not in os.environ:
        pytest.skip("LIT_JAX_TEST_DATA is not set")
    return Path(os.environ["LIT_JAX_TEST_DATA"])
