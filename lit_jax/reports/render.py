"""Renders a template as one HTML file that needs no network and runs no script. Every value is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2

import lit_jax
from input_pipeline.errors import InputError
from input_pipeline.images import decoding
from input_pipeline.io.files import atomic_write
from input_pipeline.pairs import ImageSet


def write(path: Path, template: str, **values: Any) -> None:
    page = _templates.get_template(template).render(values)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))  # a file's name need not be UTF-8


def thumbnail(source: ImageSet, index: int, size: int) -> str | None:
    """An image as a data URL, or None if it is unreadable or an external embedding."""
    try:
        image = decoding.decode(source.open(index))
    except InputError:
        return None
    image.thumbnail((size, size))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("lit_jax.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(thumbnail=thumbnail, version=lit_jax.__version__)
_templates.filters.update(percent=lambda fraction: f"{100 * fraction:.1f}", thousands="{:,}".format)
