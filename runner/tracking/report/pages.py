"""Renders a template to one self-contained HTML file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

from macml.runner.policy.pace import duration
from macml.runner.records.files import replacing

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"duration": duration, "thousands": "{:,}".format, "number": "{:.4g}".format}


def write_page(path: Path, template: str, **values: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(
            _TEMPLATES.get_template(template).render(values), encoding="utf-8", errors="replace"
        )
