"""What organisations sign does not depend on a library's version, and under rules version 2 holds no prose."""

import json
import math
import pickle
import struct
from functools import partial

import pydantic_core
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import fedloom
from fedloom.aggregation import AggregationReport
from fedloom.aggregation.report_encoding import is_same_report
from fedloom.audit import read_roots, verify
from fedloom.common.reasons import Reason, ReasonCode, decode_reason, encode_reason
from fedloom.metrics.rejection_reasons import describe_ballot_reason
from fedloom.tensors.weights import Layout
from fedloom.training.update_validation import encode_ballot_reason
from tests.release import golden
from tests.release.scenarios import SIMULATED_JOBS

REPORT = AggregationReport(
    format=2,
    round_number=3,
    accepted=(0, 10),
    rejected={
        11: Reason(ReasonCode.COLUMN_OUTLIER, 'é "a":b', 1e16, math.inf),
        2: Reason(ReasonCode.KRUM_RANK, 3, 4),
    },
    flags={10: (), 2: (0, 5)},
    similarity={10: -0.0, 2: 1e16, 0: 5e-324, 11: -math.nan},
    mean_sample_count=64,
    defence_state={2: (0.1, -math.inf), 0: ()},
)
CONTENT = (
    b'{"format":2,"round":3,"accepted":[0,10],"rejected":{"2":"krum_rank:3:4",'
    b'"11":"column_outlier:%c3%a9%20%22a%22%3ab:4341c37937e08000:7ff0000000000000"},"flags":{"2":[0,5],"10":[]},'
    b'"similarity":{"0":"0000000000000001","2":"4341c37937e08000","10":"8000000000000000","11":"7ff8000000000000"},'
    b'"mean_sample_count":64,"defence_state":{"0":"","2":"3fb999999999999afff0000000000000"}}'
)
SIGNED_CODES = """
    unavailable malformed not_safetensors wrong_label missing_tensor:s extra_tensor:s wrong_tensor_type:s:s:s no_samples
    non_finite:s out_of_range:s negative_variance:s undecryptable_shares wrong_commitment budget_spent model_fails
    below_min_accuracy large_change:f:f large_layer_change:f:f large_buffer_change:f:f column_outlier:s:f:f collusion:i
    outlier_layers:i:i outlier_model krum_rank:i:i bulyan unreadable_share too_large too_few_nodes single_organisation
    too_few_permitted majority_by_exclusion
"""
FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
PARAMETERS = {int: st.integers(), float: st.floats(), str: st.text()}
REASONS = st.sampled_from(ReasonCode).flatmap(
    lambda code: st.builds(Reason, st.just(code), *map(PARAMETERS.get, code.parameter_types))
)


def test_format_2_is_pinned():
    assert REPORT.to_bytes() == CONTENT
    assert AggregationReport.from_bytes(CONTENT).rejected == REPORT.rejected


def test_the_signed_codes_and_their_parameter_types_are_pinned():
    codes = {":".join([code.name.lower(), *(kind.__name__[0] for kind in code.parameter_types)]) for code in ReasonCode}
    assert set(SIGNED_CODES.split()) <= codes


def test_format_2_does_not_sign_the_text_of_a_reason(monkeypatch):
    monkeypatch.setattr(ReasonCode.KRUM_RANK, "template", "rank {}/{}")
    report = AggregationReport.from_bytes(CONTENT)
    assert (report.rejected[2], report.to_bytes()) == ("rank 3/4", CONTENT)


@given(st.lists(st.floats()), REASONS | st.text())
def test_format_2_keeps_every_bit_and_every_reason(values, reason):
    report = AggregationReport(format=2, round_number=1, rejected={0: reason}, defence_state={0: values})
    decoded = AggregationReport.from_bytes(report.to_bytes())
    for actual, expected in zip(decoded.defence_state[0], values, strict=True):
        assert math.isnan(actual) if math.isnan(expected) else struct.pack("d", actual) == struct.pack("d", expected)
    assert decoded.rejected == {0: reason}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b',"round"', b', "round"'),
        (b'"format":2', b'"format":2.0'),
        (b'"round":3', b'"round":"3"'),
        (b'"round":3', b'"round":3,"round":3'),
        (b'"round":3', b'"round":3,"note":0'),
        (b"[0,10]", b"[10,0]"),
        (b'"2":[0,5],"10":[]', b'"10":[],"2":[0,5]'),
        (b'"2":[0,5]', b'"02":[0,5]'),
        (b"krum_rank:3:4", b"Krum ranks it 3 of 4"),
        (b"krum_rank:3:4", b"KRUM_RANK:3:4"),
        (b"krum_rank:3:4", b"krum_rank:+3:4"),
        (b"krum_rank:3:4", b"krum_rank:3"),
        (b"%c3%a9", b"%C3%A9"),
        (b"%c3%a9", b"%c3"),
        (b"3fb999999999999a", b"3FB999999999999A"),
        (b"3fb999999999999a", b"3fb9"),
        (b"7ff8000000000000", b"7ff8000000000001"),
        (b'"0000000000000001"', b"5e-324"),
        (b'"similarity"', b'"other"'),
        (CONTENT, b"[]"),
        (CONTENT, b"[" * 100_000),
    ],
    ids=lambda content: content[:24].decode(),
)
def test_only_the_canonical_bytes_of_format_2_parse_or_match(old, new):
    with pytest.raises(ValueError):
        AggregationReport.from_bytes(changed := CONTENT.replace(old, new))
    assert not is_same_report(changed, CONTENT)


@given(st.lists(FINITE_FLOATS), st.text())
@example([1e15, 1e16, 1.5e16, 1e100, 1e-4, 1e-5, -1.5e-5, 1e-6, 1.5e-7, 1e-10, -0.0, 5e-324], '"\\/\b\t\x1f\x7fé')
def test_format_1_is_what_pydantic_writes_with_a_sign_in_every_exponent(values, text):
    report = AggregationReport(round_number=1, rejected={0: text}, defence_state={0: values})
    assert is_same_report(report.model_dump_json().encode(), report.to_bytes())
    assert AggregationReport.from_bytes(report.to_bytes()) == report
    if pydantic_core.to_json(1e16) == b"1e+16":
        assert report.to_bytes() == report.model_dump_json().encode()


def test_format_1_has_one_spelling_of_floats_under_any_pydantic():
    report = AggregationReport(round_number=1, defence_state={0: (1e15, 1e16, 1.5e-5, 1.5e-7)})
    assert report.to_bytes().endswith(b'"memory":{"0":[1000000000000000.0,1e+16,0.000015,1.5e-7]}}')


@pytest.mark.parametrize(
    ("signed", "is_same"),
    [
        (b'{"a":"1e+16","b":1e16,"c":1e-07,"d":0.0,"e":1}', True),
        (b'{"a":"1e16","b":1e+16,"c":1e-7,"d":0.0,"e":1}', False),
        (b'{"a":"1e+16","b":1.0000000000000002e16,"c":1e-7,"d":0.0,"e":1}', False),
        (b'{"a":"1e+16","b":1e+16,"c":1e-7,"d":-0.0,"e":1}', False),
        (b'{"a":"1e+16","b":1e+16,"c":1e-7,"d":0.0,"e":1.0}', False),
        (b'{"a":"1e+16","b":1e+16,"c":1e-7,"d":0.0,"e":1,"e":1}', False),
    ],
)
def test_format_1_reports_may_differ_only_in_the_spelling_of_floats(signed, is_same):
    assert is_same_report(signed, b'{"a":"1e+16","b":1e+16,"c":1e-7,"d":0.0,"e":1}') == is_same


@given(st.lists(st.text(), min_size=1).map(tuple))
def test_the_layout_file_is_what_pydantic_writes(names):
    layout = Layout(parameters=names, tied_weights=((names[0], names[-1]),))
    assert layout.to_bytes() == layout.model_dump_json().encode()


@pytest.mark.parametrize(("pydantic_version", "has_sign"), [("2.9", False), ("2.14", True)])
def test_a_version_1_bundle_with_a_huge_rejected_update_passes(pydantic_version, has_sign, tmp_path):
    directory = golden.extract_fixture("float-spellings", tmp_path) / pydantic_version
    reports = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    (report, _) = [content for content in reports if content.startswith(b'{"format":1,"round"')]
    assert max(json.loads(report)["similarity"].values()) >= 1e16 and (b"e+" in report) == has_sign

    audit = verify(directory / "audit", roots=read_roots([directory / "roots.pem"]))

    assert (audit.failure, audit.recomputed) == (None, 2)


@given(REASONS)
def test_a_reason_survives_a_ballot_and_a_worker_process(reason):
    assert describe_ballot_reason(encode_reason(reason)) == decode_reason(encode_reason(reason)) == reason
    assert encode_reason(pickle.loads(pickle.dumps(reason))) == encode_reason(reason)


@pytest.mark.parametrize("text", ["it reports no samples", "", "non_finite", "large_change:0:0", "collusion:x"])
def test_a_ballots_reason_that_is_not_a_code_is_shown_as_it_is(text):
    assert describe_ballot_reason(text) == text


@pytest.mark.parametrize(
    ("reason", "version_1", "version_2"),
    [
        (Reason(ReasonCode.MISSING_TENSOR, "fc.weight"), "tensor fc.weight is missing", "missing_tensor:fc.weight"),
        (Reason(ReasonCode.MISSING_TENSOR, "é" * 100), "its file is malformed", "malformed"),
        (
            Reason(ReasonCode.MEASURED_ACCURACY, 0.432, 0.5),
            "its accuracy on held-out data is below federation.min_accuracy",
            "below_min_accuracy",
        ),
    ],
)
def test_a_ballot_fits_the_ledger_and_holds_no_measured_accuracy(reason, version_1, version_2):
    assert [encode_ballot_reason(reason, version, 200) for version in (1, 2)] == [version_1, version_2]


def test_a_simulation_records_its_rules_version_and_resumes_under_it(tmp_path):
    directory, formats = golden.extract_fixture("results", tmp_path), []

    def read_report_format(output_directory, _):
        formats.extend(json.loads(path.read_bytes())["format"] for path in output_directory.rglob("verdicts.json"))
        raise InterruptedError

    for name, expected_version in (("unfinished", 1), ("new", 2)):
        formats.clear()
        on_round = partial(read_report_format, directory / name)
        with pytest.raises(InterruptedError):
            fedloom.simulate(SIMULATED_JOBS["unfinished"], directory / name, workers=1, on_round=on_round)
        result = fedloom.simulate(SIMULATED_JOBS["unfinished"], directory / name, workers=1)
        assert (formats, result.rules_version, result.ending) == ([expected_version], expected_version, "rounds")
