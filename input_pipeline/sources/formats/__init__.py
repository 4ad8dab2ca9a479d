"""One module for each format. A format recognises a path and yields its rows as Arrow batches (see batch.py)."""
