from fedloom.aggregation import AggregationReport
from fedloom.metrics.round_summary import summarise_round

REPORT = AggregationReport(
    round_number=3,
    accepted=(0, 10),
    rejected={2: "outlier"},
    flags={0: (), 2: (0, 1), 10: ()},
    similarity={0: 1.0, 2: 4.0, 10: 1.0},
)
COUNTS = {
    "Org1": {"correct": [1, 2], "total": [2, 2]},
    "Org2": {"correct": [9], "total": [1]},
}


def test_every_sampled_client_has_exactly_one_outcome():
    summary = summarise_round(selected=[0, 2, 4, 7, 10], refused={7: "malformed"}, report=REPORT)
    assert (summary.accepted, summary.missing) == ([0, 10], [4])
    assert (summary.refused, summary.filtered) == ({7: "malformed"}, {2: "outlier"})
    assert list(summary.rejected) == [2, 7]
    assert summary.scalar_metrics == summary.scalar_metrics_by_organisation == {}


def test_a_permitted_client_is_not_missing_when_the_report_is_unavailable():
    summary = summarise_round(selected=[0, 1, 2], submitted=[0, 1], refused={1: "malformed"}, report=None)
    assert (summary.accepted, summary.rejected, summary.missing, summary.flags) == ([], {1: "malformed"}, [2], {})


def test_scalar_metrics_omit_undefined_values_and_inconsistent_counts():
    summary = summarise_round(selected=[], refused={}, report=None, counts=COUNTS)
    expected = {"accuracy": 0.75, "sensitivity": 1.0, "specificity": 0.5}
    assert summary.scalar_metrics == expected
    assert summary.scalar_metrics_by_organisation == {"Org1": expected, "Org2": {}}


def test_a_round_result_names_clients_by_string_in_numeric_order():
    summary = summarise_round(selected=[0, 2, 4, 10, 11], refused={11: "malformed"}, report=REPORT, counts=COUNTS)
    result = summary.to_round_result(round_number=3, seconds=0.5, model_sha256="ab", dissenters=["Org2"])
    assert (result.round, result.accuracy, result.attested, result.dissenters) == (3, 0.75, [], ["Org2"])
    assert (result.accepted, list(result.rejected), result.missing) == (["0", "10"], ["2", "11"], ["4"])
    assert (result.flags["2"], result.similarity["2"], result.similarity_variance) == ([0, 1], 4.0, 2.0)
