"""`fedloom init`: generating a small project that runs without changes."""

import random
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.common.inline_toml import format_inline_toml
from fedloom.project.schema_inference import infer_table_schema

_PROJECT_FILES, _EXAMPLE_TABLE = ("job.toml", "model.py", "node.toml"), "patients.csv"


def create_project(directory: Path, table: Path | None, label: str | None, columns: Sequence[str]) -> list[str]:
    """Write a job file, a model and a node configuration to `directory`, and return the messages for the user.

    The schema is inferred from `table`, whose label column is `label`; `columns` names the columns of a file without a
    header. Without `table`, a table of synthetic patients is generated. No existing file is overwritten.
    """
    if (table is None) != (label is None) or (columns and not table):
        raise UserError("--table and --label go together, and --columns needs both. Give them all, or none.")
    paths = [directory / name for name in (*_PROJECT_FILES, *[_EXAMPLE_TABLE] * (table is None))]
    if existing := [path for path in paths if path.exists()]:
        raise UserError(f"{existing[0]} exists already, and is left as it is. Choose another directory.")
    if table is None:
        write_atomically(directory / _EXAMPLE_TABLE, _generate_example_table())
    source = (table or directory / _EXAMPLE_TABLE).resolve()
    schema, warnings = infer_table_schema(source, label or "outcome", columns)
    table_path = source.relative_to(directory.resolve()) if source.is_relative_to(directory.resolve()) else source
    environment = Environment(loader=PackageLoader("fedloom.project"), undefined=StrictUndefined, trim_blocks=True)
    environment.filters["format_toml"] = format_inline_toml
    output_count = len(schema.label.class_names) or 1
    values = {"table": schema.model_dump(), "warnings": warnings, "path": str(table_path), "output_count": output_count}
    values["source"] = {
        "path": str(table_path),
        "hold_out": 0.2,
        "allowed_columns": schema.used_columns,
        "label_columns": [schema.label.column],
    } | ({"columns": schema.columns} if schema.columns else {})
    for name in _PROJECT_FILES:
        write_atomically(directory / name, environment.get_template(f"{name}.j2").render(values) + "\n")
    return [*(f"Wrote {path}" for path in paths), *warnings]


def _generate_example_table() -> str:
    rng, lines = random.Random(1), ["id,age,smoker,blood pressure,cholesterol,outcome"]
    for patient_id in range(1, 601):
        age, smoker = rng.randint(30, 85), rng.choice(("never", "never", "former", "current"))
        pressure, cholesterol = round(rng.gauss(105 + age / 2, 14)), round(rng.gauss(5.3, 0.9), 1)
        risk = (age - 58) / 12 + (pressure - 134) / 12 + (cholesterol - 5.3) + 2 * (smoker == "current") - 0.5
        outcome = "ill" if risk + rng.gauss(0, 0.8) > 0 else "healthy"
        lines.append(f"{patient_id},{age},{smoker},{pressure},{cholesterol if rng.random() > 0.05 else ''},{outcome}")
    return "\n".join(lines) + "\n"
