import pytest

from fedloom.metrics.results import PoolResult
from fedloom.report import write_report
from tests.report.factories import make_large_result, make_result, make_round_result
from tests.report.html_page import HTML_INJECTION, HtmlPage


@pytest.fixture
def render_report(tmp_path):
    def render_and_parse(result):
        write_report(result, tmp_path / "report.html")
        return HtmlPage(tmp_path / "report.html")

    return render_and_parse


def test_attacked_and_clean_rounds_have_separate_heatmaps(render_report):
    clean = [
        make_round_result(
            round_number, accuracy=0.5, accepted=["0", "1"], flags={"0": [], "1": [0] * (round_number == 1)}
        )
        for round_number in (1, 2)
    ]
    outcomes = {"accepted": ["1"], "rejected": {"0": "too far out"}, "flags": {"0": [1], "1": []}, "missing": ["2"]}
    last_round = make_round_result(3, accuracy=0.875, backdoor_accuracy=0.02, **outcomes)
    page = render_report(make_result([*clean, last_round], {"attack": {"clients": [0], "start_round": 3}}))

    flagged = [title for title in page.get_attribute_values("title") if " of " in title and ": 0.0%" not in title]
    assert flagged == ["second: 100.0% of 1 update", "first: 50.0% of 2 updates"]
    assert {"Round 3: rejected (too far out)", "Round 3: missing", "Round 2: accepted"} <= set(
        page.get_attribute_values("title")
    )
    assert "Accuracy 87.5%" in page.text and "Backdoor accuracy 2.0%" in page.text
    assert "Poisoned rejected 100.0% 1 of 1 updates Honest rejected 0.0% 0 of 5 updates" in page.text
    assert "attacker Client 0" in page.text and "attacker Client 1" not in page.text
    assert "attack starts" in page.texts


def test_dissenters_and_withheld_contributions_are_listed(render_report):
    rounds = [
        make_round_result(1, attested=["Org1", "Org2"], dissenters=["Org3"]),
        make_round_result(2, attested=["Org1", "Org3"]),
    ]
    pool = PoolResult(sha256="ef" * 32, samples=12, given={"0": 12}, withheld={"1": "its cap is 0"})
    page = render_report(make_result(rounds, ledger="fabric", pool=pool))
    assert "Org1 2 of 2 none none Org2 1 of 2 none 2 Org3 1 of 2 1 none" in page.text
    assert "12 samples from 1 client, without labels" in page.text and "its cap is 0 1" in page.text


@pytest.mark.parametrize(
    "rounds", [[], [make_round_result(1, accuracy_by_class=[None], accuracy_by_organisation={"Org1": None})]]
)
def test_sections_without_data_are_omitted(render_report, rounds):
    page = render_report(make_result(rounds, ending="cancelled"))
    assert page.headings == ["Settings"]
    assert "The job was cancelled." in page.texts


def test_a_one_sided_exclusion_names_who_refused(render_report):
    page = render_report(make_result([make_round_result(7, one_sided_exclusions={"1": [HTML_INJECTION]})]))
    assert "One-sided exclusions" in page.headings and HTML_INJECTION in page.texts and page.is_inert()


def test_user_text_is_escaped(render_report):
    outcomes = {
        "rejected": {HTML_INJECTION: HTML_INJECTION},
        "flags": {HTML_INJECTION: [0]},
        "dissenters": [HTML_INJECTION],
    }
    result = make_result(
        [make_round_result(1, accuracy=1.0, accuracy_by_organisation={HTML_INJECTION: 1.0}, **outcomes)],
        {"purpose": HTML_INJECTION, "data": {"path": HTML_INJECTION}},
        layers=[HTML_INJECTION],
        organisations={HTML_INJECTION: [HTML_INJECTION]},
        notes=[HTML_INJECTION],
        pool=PoolResult(sha256=HTML_INJECTION, samples=0, given={HTML_INJECTION: 0}, withheld={"1": HTML_INJECTION}),
    )
    page = render_report(result)
    assert page.is_inert()
    assert page.texts.count(HTML_INJECTION) >= 7


def test_a_huge_job_gets_a_small_report_that_shows_its_attackers(render_report, tmp_path):
    page = render_report(make_large_result())
    assert (tmp_path / "report.html").stat().st_size < 2_000_000
    assert "attacker Client 7000" in page.text and "attacker Client 9999" in page.text
    assert "The 20 weakest of 1,000 classes" in page.texts
    assert len(page.headings) == 8
