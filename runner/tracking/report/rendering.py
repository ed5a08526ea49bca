"""Self-contained HTML pages, with Matplotlib figures as inline SVG whose colours follow the page's theme."""

from __future__ import annotations

import io
import math
import re
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, LogLocator, NullLocator, ScalarFormatter

from macml.runner.number_text import format_number
from macml.runner.policy.pace import duration
from macml.runner.records.files import replacing

# Placeholder colours, which `svg` replaces with the style sheet's variables.
INK = "#010101"
GRID = "#020202"
BLUE = "#030303"
ORANGE = "#040404"
RED = "#050505"
GREY = "#060606"
GREEN = "#070707"
PURPLE = "#080808"
TEAL = "#090909"
# Every chart fits a phone at about its own size, so its text stays legible. A wider page puts two side by side.
_WIDTH_INCHES = 3.7
CSS_VARIABLES = {
    INK: "--muted",
    GRID: "--line",
    BLUE: "--blue",
    ORANGE: "--orange",
    RED: "--red",
    GREY: "--grey",
    GREEN: "--green",
    PURPLE: "--purple",
    TEAL: "--teal",
}
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), GRID),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left", "legend.frameon"), False),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size", "ytick.minor.size"), 0),
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "lines.linewidth": 1.4,
}
_drawing = threading.Lock()  # The style is global.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "duration": duration,
    "thousands": "{:,}".format,
    "number": format_number,
    "percent": "{:.0%}".format,
    "share": lambda value: "-" if math.isnan(value) else f"{value:.3f}",
}


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render a Jinja template with these values, and write the HTML atomically to `path`."""
    with replacing(path) as scratch:
        scratch.write_text(
            _TEMPLATES.get_template(template).render(values), encoding="utf-8", errors="replace"
        )


def svg(draw: Callable[[Figure], None], height_inches: float) -> Markup:
    """Let `draw` fill a new Matplotlib figure, and return it as inline SVG whose colours follow the page's theme."""
    with _drawing, matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure = Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained")
        file = io.StringIO()
        draw(figure)
        for axes in figure.axes:
            for axis in (axes.xaxis, axes.yaxis):
                # Matplotlib's own would move a factor such as 1e5 into a corner.
                if isinstance(axis.get_major_formatter(), ScalarFormatter | LogFormatter):
                    axis.set_major_formatter(_format_tick)
        figure.savefig(
            file,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")),
        )
    text = file.getvalue()
    text = text[text.index("<svg") :]
    text = re.sub(r"<style.*?</style>|font-family: [^;\"]*;?", "", text, flags=re.DOTALL)
    for colour, variable in CSS_VARIABLES.items():
        text = text.replace(f": {colour}", f": var({variable})")
    return Markup(text)  # Matplotlib has escaped every label.


def _format_tick(value: float, position: float) -> str:
    """Write a tick's value, with enough digits to tell close ticks apart and without the noise of rounding."""
    return format_number(round(value, 15), digits=7)


def use_log_scale(axis: Axes, low: float, high: float) -> None:
    """Give the y axis a labelled log scale that holds all from `low` to `high`, and ends on a tick at each side."""
    multiples = (1, 2, 5) if high / low < 300 else (1,)
    powers = range(math.floor(math.log10(low)) - 1, min(308, math.ceil(math.log10(high)) + 1))
    ticks = [multiple * 10.0**power for power in powers for multiple in multiples]
    bottom = max((tick for tick in ticks if 0 < tick <= low), default=low)
    top = min((tick for tick in ticks if tick >= high), default=high)
    axis.set_yscale("log")
    axis.set(ylim=(bottom / 1.05, top * 1.05), ylabel="log scale")
    axis.yaxis.set(major_locator=LogLocator(subs=multiples, numticks=9), minor_locator=NullLocator())


def shortened(text: str, most: int) -> str:
    """Cut a text to at most `most` characters, ending in an ellipsis if it was longer."""
    return text if len(text) <= most else f"{text[: most - 1]}…"
