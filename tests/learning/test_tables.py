import csv
import io

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedloom
from fedloom import UserError
from fedloom.common.files import get_bundled_directory
from fedloom.data.table_encoder import TableEncoder
from fedloom.experiments.setup import set_up_experiment
from fedloom.job.table import TableSchema
from tests.learning.factories import make_tiny_job, simulate_tiny_job, write_file, write_price_table

FEATURES = {"dose": {"range": [0, 2000]}, "blood type": {"categories": ["A", "B"]}, "stage": {"categories": [1, 2]}}
SCHEMA = {"label": {"column": "grade", "thresholds": [0]}, "features": FEATURES}
HEADER = "dose,blood type,stage,note,grade\n"
BODY = "1500.5,A,1,x,0\n1.125,B,2,y,3\n,B,2,z,1\n"
CLEAN = HEADER + BODY
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

FORMAT_VARIANTS = {
    "semicolons and decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1500", "1.500"),
    "thousands in quotes": CLEAN.replace("1500.5", '"1,500.5"'),
    "thousands with a space": EUROPEAN.replace("1500", "1\u202f500"),
    "tabs": CLEAN.replace(",", "\t"),
    "letter case": CLEAN.swapcase().replace("BLOOD TYPE", "Blood_Type"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "title rows": "Dose, by grade\nsep=;\nGrade;;;;\n" + EUROPEAN,
    "quotes": CLEAN.replace(",x,", ',"one, ""two""\nthree",').replace("A", '"A"'),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing empty cells": CLEAN.replace("\n", ",,\n"),
    "categories as decimals": CLEAN.replace(",2,", ",2.0,"),
    "another missing-value marker": CLEAN.replace("\n,", "\nn/a,"),
    "a second header": CLEAN.replace("\n1.125", f"\n{HEADER}1.125"),
    "another order": "grade,stage,blood type,dose\n0,1,A,1500.5\n3,2,B,1.125\n1,2,B,\n",
}


def encode_table(path, content, **schema_changes):
    return TableEncoder(write_file(path, content), TableSchema(**SCHEMA | schema_changes)).encode_samples()


def test_rows_are_scaled_by_the_schema_alone(tmp_path):
    samples = encode_table(tmp_path / "t.csv", CLEAN + "9999,?,1,,0")
    expected = [[0.5005, 0, 1, 0, 1, 0], [-0.998875, 0, 0, 1, 0, 1], [0, 1, 0, 1, 0, 1], [1, 0, 0, 0, 1, 0]]
    assert samples.inputs == pytest.approx(np.array(expected))
    assert samples.labels.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_every_format_variant_gives_the_same_samples(variant, tmp_path):
    assert (
        encode_table(tmp_path / "a", FORMAT_VARIANTS[variant]).to_bytes()
        == encode_table(tmp_path / "b", CLEAN).to_bytes()
    )


@pytest.mark.parametrize("content", [BODY, CLEAN, "Our patients\n\n" + EUROPEAN.partition("\n")[2]])
def test_a_file_needs_no_header_where_the_schema_names_its_columns(content, tmp_path):
    samples = encode_table(tmp_path / "a", content, columns=HEADER.strip().split(","))
    assert samples.to_bytes() == encode_table(tmp_path / "b", CLEAN).to_bytes()


def test_parquet_gives_the_same_samples(tmp_path):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(io.BytesIO(CLEAN.encode())), file := io.BytesIO())
    assert (
        encode_table(tmp_path / "a.parquet", file.getvalue()).to_bytes()
        == encode_table(tmp_path / "b", CLEAN).to_bytes()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1.125", "high"), "row 3, column 'dose': 'high' is not a usable number"),
        (CLEAN.replace("1.125", "1e999"), "row 3, column 'dose': '1e999' is not a usable number"),
        ("Title\n\n" + CLEAN.replace("A", "AB"), "row 4, column 'blood type': 'AB' is none of A, B"),
        (CLEAN.replace("z,1", "z,?"), "row 4, column 'grade': '?' leaves the row with no label"),
        (CLEAN.replace("1500.5", "1500,5"), "row 2: the table has 5 columns, but this row has 6"),
        (CLEAN.replace(",x,", ',"x,'), "row 2: unexpected end of data. Look there for a quote"),
        (EUROPEAN.replace("1500,5", "15"), "row 3, column 'dose': '1,125' may be 1125 or 1.125"),
        (CLEAN.replace("stage", "stages"), "row 1: there is no column 'stage'. If it is 'stages', rename it"),
        (CLEAN.replace("note", "Dose"), "has 2 columns named 'dose'"),
        (BODY, "if the file has no header, name its columns"),
        (HEADER + "5000,A,1,,0\n" * 11, "row 2, column 'dose': '5000' is outside 0 to 2000, as in 11 of 11 rows"),
        (CLEAN.replace("z", "é").encode("latin-1"), "row 4: this is not UTF-8"),
        (HEADER, "has no rows"),
        ("", "is empty"),
        (b"PAR1 cut off", "Save the table again"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_error_names_the_file_row_and_cause(content, message, tmp_path):
    with pytest.raises(UserError, match=r"ward 7\.csv") as error_info:
        encode_table(tmp_path / "ward 7.csv", content)
    assert message in str(error_info.value)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.decimals(0, 2000, places=3), min_size=1, max_size=5), st.sampled_from(",;\t"), st.booleans())
def test_a_number_is_parsed_correctly_or_reported_as_ambiguous(tmp_path_factory, doses, delimiter, decimal_comma):
    cells = [str(dose).replace(".", "," if decimal_comma else ".") for dose in doses]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([HEADER.strip().split(","), *([cell, "A", 1, "", 0] for cell in cells)])
    try:
        encoded = encode_table(tmp_path_factory.getbasetemp() / "numbers.csv", text.getvalue()).inputs[:, 0]
    except UserError as error:
        assert "may be" in str(error) and all(1 <= dose < 1000 for dose in doses)
    else:
        assert encoded == pytest.approx([float(dose) / 1000 - 1 for dose in doses], abs=1e-6)


def test_a_regression_reports_and_predicts_in_the_labels_own_unit(tmp_path):
    result = simulate_tiny_job(
        tmp_path / "out", data=write_price_table(tmp_path / "t.csv"), model__name="linear", train__epochs=30
    )
    metrics = result.rounds[-1].metrics
    assert metrics["r2"] > 0.99 and 0 < metrics["mae"] < metrics["rmse"] < 5000
    assert "Root mean squared error" in (tmp_path / "out/report.html").read_text()
    (row,) = fedloom.predict(
        tmp_path / "out/exported.safetensors", write_file(tmp_path / "new", "Town;Area\nSouth;100")
    )
    assert row == {"row": 2, "prediction": pytest.approx(250_000, rel=0.02)}
    with pytest.raises(UserError, match="target_accuracy needs classes"):
        simulate_tiny_job(tmp_path / "other", data=write_price_table(tmp_path / "t.csv"), target_accuracy=0.9)


def test_each_file_is_one_client_and_is_tested_by_its_own_organisation(tmp_path):
    data, *_ = (write_price_table(tmp_path / f"{row_count}.csv", row_count) for row_count in (50, 100, 10))
    data |= {"path": str(tmp_path), "files": ["50.csv", "100.csv", "10.csv"]}
    experiment = set_up_experiment(make_tiny_job(data=data))
    assert list(map(len, experiment.clients)) == [40, 80, 8]
    assert list(map(len, experiment.held_out.values())) == [10, 20, 2]


def test_the_heart_disease_job_trains_and_excludes_no_hospital(real_data, tmp_path):
    job = fedloom.load_job(
        get_bundled_directory("jobs") / "heart-disease.toml", {"data.path": str(real_data / "heart-disease")}
    )
    result = fedloom.simulate(job, tmp_path, workers=1)
    assert result.rounds[-1].accuracy > 0.78 and result.rounds[-1].metrics["auroc"] > 0.85
    assert not result.flagged and sum("2" in record.accepted for record in result.rounds) >= 27
