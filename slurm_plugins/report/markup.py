"""The parts of a page that needs no network and runs no script."""

import html
from collections.abc import Iterable, Sequence
from importlib.resources import files
from string import Template

from slurm_plugins.printable import printable


def document(package: str, title: str, **parts: str) -> str:
    """That package's page.html, filled in and framed. The title and the parts are HTML already."""
    return Template(_read(__package__, "frame.html")).substitute(
        title=title,
        style=_read(__package__, "page.css"),
        body=Template(_read(package, "page.html")).substitute(parts),
    )


def text(untrusted: str) -> str:
    return html.escape(printable(untrusted))


def table(css: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    head = head and f"<thead><tr>{head}</tr></thead>"
    return f'<table class="{css}">{head}<tbody>\n{body}</tbody></table>'


def _read(package: str, name: str) -> str:
    return (files(package) / name).read_text(encoding="utf-8")
