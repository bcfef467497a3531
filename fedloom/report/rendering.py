"""Jinja template rendering. Autoescaping is on, so text from users cannot become markup."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedloom.common.formatting import format_count, format_list, format_percent, format_setting, truncate_text


def render_template(template: str, **values: Any) -> Markup:
    """Render the file `template` in `report/templates` with `values` as its variables."""
    return Markup(_ENVIRONMENT.get_template(template).render(values))


_ENVIRONMENT = Environment(
    loader=PackageLoader("fedloom.report"),
    autoescape=True,
    extensions=["jinja2.ext.do"],
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    format_count=format_count,
    format_list=format_list,
    format_percent=format_percent,
    format_setting=format_setting,
    truncate_text=truncate_text,
)
