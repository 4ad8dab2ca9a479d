"""Local and gs:// files, the disk cache, memory-mapped columns, and the late import of TensorFlow."""
