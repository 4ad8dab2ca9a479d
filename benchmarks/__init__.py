"""Is lit_jax right and fast on this device? See `python -m benchmarks.check --help`."""
