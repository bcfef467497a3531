"""The parts of a job's description, and their layout in a terminal. `job_description` fills them in."""

import textwrap
from collections.abc import Iterator

from pydantic import BaseModel

_LINE_WIDTH = 100
_TITLE_WIDTH = 12
_MAX_COLUMN_NAME_WIDTH = 32
_LONG_COLUMN_COUNT = 40
"""Above this many columns, the warnings would scroll out of view, so they are repeated at the end."""
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


class DescriptionSection(BaseModel):
    """A group of settings by key, with sentences that say what they mean."""

    title: str
    settings: dict[str, str]
    notes: list[str] = []


class ColumnDescription(BaseModel):
    """A table column that the job reads, and how it is encoded."""

    name: str
    is_label: bool
    encoding: str


class JobDescription(BaseModel):
    """Everything that a job asks of its members. The proposer's text is quoted, and has only printable characters."""

    warnings: list[str]
    summary: list[str]
    sections: list[DescriptionSection]
    columns: list[ColumnDescription]

    def format_lines(self) -> Iterator[str]:
        """Yield the whole description as lines for a terminal, warnings first."""
        yield from self.format_warnings()
        for sentence in self.summary:
            yield from wrap_text(sentence, "- ")
        yield ""
        for section in self.sections:
            settings = ", ".join(
                f"{key}{_NO_BREAK_SPACE}={_NO_BREAK_SPACE}{value}" for key, value in section.settings.items()
            )
            for line in wrap_text(settings, section.title.ljust(_TITLE_WIDTH)):
                yield line.replace(_NO_BREAK_SPACE, " ")
            for note in section.notes:
                yield from wrap_text(note, " " * _TITLE_WIDTH)
        if self.columns:
            yield from ("", f"The job reads {len(self.columns):,} columns:")
            name_width = min(_MAX_COLUMN_NAME_WIDTH, max(len(column.name) for column in self.columns))
            for column in self.columns:
                role = "label" if column.is_label else "feature"
                yield from wrap_text(
                    f"{column.name.ljust(name_width)}  {column.encoding}", f"  {role}".ljust(_TITLE_WIDTH)
                )
        if len(self.columns) > _LONG_COLUMN_COUNT and self.warnings:
            yield from ("", *list(self.format_warnings())[:-1])

    def format_warnings(self) -> Iterator[str]:
        """Yield the warnings and an empty line, or nothing if there are none."""
        for warning in self.warnings:
            yield from wrap_text(warning, "Warning: ")
        if self.warnings:
            yield ""


def wrap_text(text: str, prefix: str) -> list[str]:
    """Wrap `text` after `prefix`, and indent the other lines, so that no part of it can pass for a line of ours."""
    return textwrap.wrap(
        text, _LINE_WIDTH, initial_indent=prefix, subsequent_indent=" " * len(prefix), break_on_hyphens=False
    )
