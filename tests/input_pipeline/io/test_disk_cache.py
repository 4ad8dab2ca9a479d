import numpy as np

from input_pipeline.io.disk_cache import DiskCache


def test_arrays_are_made_once_and_again_after_any_damage(tmp_path):
    wanted, made = [np.arange(9, dtype=np.uint16), np.zeros(0), np.array([2**40])], []

    def check():
        found = DiskCache(tmp_path).arrays("key", lambda: made.append(1) or wanted)
        for array, other in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(array, other, strict=True)

    check(), check()
    assert len(made) == 1
    (path,) = tmp_path.iterdir()
    for place in np.random.default_rng(0).integers(path.stat().st_size, size=20):
        content = bytearray(path.read_bytes())
        content[place] ^= 1
        path.write_bytes(content[: place if place % 2 else None])
        check()
    assert len(made) == 21
