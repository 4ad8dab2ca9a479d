"""What disks do to files: flipped bits, zeroed tails, and no room."""

import contextlib
import resource

import numpy as np

from input_pipeline.errors import InputError


def damaged_versions(content, count, seed=0):
    """Half of the flips fall near either end, where formats keep their headers."""
    rng = np.random.default_rng(seed)
    for case in range(count):
        near = int(rng.integers(min(len(content), 128 if case % 8 == 1 else 2048)))
        place = [int(rng.integers(len(content))), near, int(rng.integers(len(content))), len(content) - 1 - near][
            case % 4
        ]
        if case % 5:
            yield content[:place] + bytes([content[place] ^ 1 << int(rng.integers(8))]) + content[place + 1 :]
        else:
            yield content[:place].ljust(len(content), b"\0")


def refusals(path, read, count):
    """Damages `path` in `count` ways, of which each must be harmless to `read()` or refused. Returns the messages."""
    content, sound, messages = path.read_bytes(), read(), []
    for version in damaged_versions(content, count):
        path.write_bytes(version)
        try:
            np.testing.assert_equal(read(), sound)
        except InputError as error:
            messages.append(str(error))
    path.write_bytes(content)
    return messages


@contextlib.contextmanager
def file_size_limit(size):
    """The system refuses to let any file of this process grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
