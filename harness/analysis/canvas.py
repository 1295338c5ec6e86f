"""What every plot shares: its style, fonts for names in any script, and the file that it goes into."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from ..errors import UsageError
from .fonts import families_for
from .tables import plain

MOST_GROUPS = 10  # as many as there are colours
STYLE: Any = {"text.parse_math": False, "font.size": 11, "axes.spines.top": False, "axes.spines.right": False}
FORMATS = (".png", ".svg", ".pdf")

type Spell = Callable[[str], str]


def check_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"cannot draw a plot into {path}; its name must end in {', '.join(FORMATS)}")


@contextmanager
def canvas(path: Path, text: str, inches: tuple[float, float]) -> Iterator[tuple[Figure, Spell]]:
    """A figure that is saved on leaving, and a function that makes any part of the user's `text` fit to draw."""
    families, missing = families_for(plain(text))
    # An SVG can leave its text to the viewer's fonts. Elsewhere, code points at least keep the names apart.
    as_text = bool(missing) and path.suffix.lower() == ".svg"
    spelled = {} if as_text else {ord(character): ascii(character)[1:-1] for character in missing}
    with rc_context(STYLE | {"font.family": families, "svg.fonttype": "none" if as_text else "path"}):
        figure = Figure(figsize=inches, layout="constrained")
        yield figure, lambda words: plain(words).translate(spelled)
        path.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            if as_text:
                warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(path, dpi=110)


def shortened(name: str) -> str:
    return name if len(name) <= 48 else "…" + name[-47:]


class PlainLabels(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def log_scale(axis: Any) -> None:
    """With plain labels, since the usual ones need the maths parser, which is off for the sake of users' names."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(PlainLabels(minor_thresholds=(1, 0.2)))
