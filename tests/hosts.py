"""Several hosts as threads of one process, for code that talks only through a `Host`."""

import itertools
import json
from concurrent.futures import Future, ThreadPoolExecutor

from input_pipeline.host import Host


def on_hosts(count, work):
    """What `work(host)` gives on each host."""
    posted = {}

    def host(index):
        channels = itertools.count()

        def channel():
            name, numbers = next(channels), itertools.count()

            def send(value):
                slots = posted.setdefault((name, next(numbers)), [Future() for _ in range(count)])
                slots[index].set_result(json.dumps(value))
                return lambda: [json.loads(slot.result(timeout=60)) for slot in slots]

            return send

        return Host(index, count, channel)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, map(host, range(count))))
