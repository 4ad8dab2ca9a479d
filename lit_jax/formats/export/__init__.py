"""A model for other libraries and servers. Every export is one folder, with a card that shows its use."""

from lit_jax.formats.export.exporter import FORMATS, check_output, export
from lit_jax.formats.export.graphs import check_finite

__all__ = ["FORMATS", "check_finite", "check_output", "export"]
