"""Scoring a model. `metrics`, `probes` and `intervals` are pure functions, which `tasks` feeds with embeddings."""
