"""Filling in the report's template."""

from base64 import b64encode
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from detector import __version__
from detector.text import printable


def render_page(**values: Any) -> bytes:
    return _template().render(version=__version__, **values).encode()


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("detector.reporting.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        base64=lambda content: b64encode(content).decode(),
        fixed=lambda value, digits=3: "–" if value is None else f"{value:.{digits}f}",
        percent=lambda share: f"{100 * share:.2f}%",
        number=lambda count: f"{count:,}",
        counted=lambda count, one, many=None: f"{count:,} {one if count == 1 else many or one + 's'}",
    )
    return environment.get_template("report.html")
