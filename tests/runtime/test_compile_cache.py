"""A restart of two hosts, of which only the first has a warm compile cache."""

import subprocess
import sys

import pytest

from tests import toys
from tests.training.faults import address

HOST = """
import sys
import jax
import numpy as np
from lit_jax.runtime import hosts

address, host, platform, cache = sys.argv[1:]
jax.config.update("jax_compilation_cache_dir", cache)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.default_backend = lambda: platform
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
hosts.connect(address, 2, int(host))
print("result", hosts.from_all_hosts(np.int32(host)).sum(), "/jax/compilation_cache/cache_hits" in events)
"""


@pytest.mark.heavy
def test_hosts_that_autotune_together_all_compile_and_others_use_what_they_have(tmp_path):
    def hits(platform):
        coordinator = address()
        commands = [[sys.executable, "-c", HOST, coordinator, host, platform, tmp_path / host] for host in "01"]
        started = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
        try:
            return [toys.finish(process).split("result 1 ")[1].split()[0] == "True" for process in started]
        finally:
            for process in started:
                process.kill()

    assert hits("cpu") == [False, False]
    assert hits("cpu") == [True, False]  # on GPUs, the second would now wait for the first's autotuning
    assert hits("gpu") == [False, False]
