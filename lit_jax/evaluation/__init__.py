"""Scoring a model. `ranking`, `metrics`, `probes` and `intervals` are pure functions, which `tasks` feeds."""
