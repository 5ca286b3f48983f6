"""Answers drawn as Markdown in a terminal. It needs the `cli` extra."""

from __future__ import annotations

from typing import TextIO

from rich.console import Console
from rich.live import Live

# A rich before 13.2 has another parser. This import then fails, and answers are plain text.
from rich.markdown import Markdown, MarkdownIt  # type: ignore[attr-defined]
from rich.segment import Segment, SegmentLines

from agent_sync.cli.output import Printer, harmless

_LONGEST_PREVIEW = 20_000  # characters; with the screen's height, it bounds the work of one refresh


class MarkdownPrinter(Printer):
    """Shows the end of a message while it comes, and then all of it, so that the scrollback holds it once."""

    def __init__(self, out: TextIO, *, is_quiet: bool = False) -> None:
        super().__init__(out, is_quiet=is_quiet)
        self._console = Console(file=out)
        self._parser = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
        self._pieces: list[str] = []
        self._live: Live | None = None

    def write(self, text: str) -> None:
        self._pieces.append(text)
        if text and not self._live:
            self._live = Live(
                console=self._console,
                get_renderable=self._preview,
                refresh_per_second=8,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)

    def end_message(self) -> None:
        live, self._live = self._live, None
        text, self._pieces = "".join(self._pieces), []
        if live:
            live.stop()
            self._console.print(SegmentLines(self._lines(text), new_lines=True), end="")

    def _preview(self) -> SegmentLines:
        lines = self._lines("".join(self._pieces)[-_LONGEST_PREVIEW:])
        return SegmentLines(lines[-max(self._console.height - 2, 1) :], new_lines=True)

    def _lines(self, text: str) -> list[list[Segment]]:
        markdown = Markdown("", hyperlinks=False)  # a link shows its address
        markdown.parsed = self._parser.parse(harmless(text))  # rich's own parser drops what looks like HTML
        # Parsing decodes escapes, such as %1B in a link, so what it gives is cleaned again.
        lines = self._console.render_lines(markdown, pad=False)
        return [[Segment(harmless(piece.text), piece.style) for piece in line] for line in lines]
