"""Evaluation tasks: retrieval, zero-shot classification and probes."""
