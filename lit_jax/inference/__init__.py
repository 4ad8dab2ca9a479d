"""What `Model` runs on: the checks of its arguments, and the towers on this host's devices."""
