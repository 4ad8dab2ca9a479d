"""Precomputed image embeddings: our store, its index, and those that the user brings."""
