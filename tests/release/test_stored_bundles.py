"""The release's bundles pass the audit, which recomputes every round and returns every figure that the release did."""

import json
import re
from pathlib import Path

import pytest

from fedloom.audit import read_roots, report_page, verify
from tests.release import golden

EXPECTED_AUDITS = golden.load_expected("audits")
REWORDED_PHRASES = {
    "models and verdicts": "models and aggregation reports",
    "organisations opened": "organisations revealed",
    "Each opened one sum": "Each revealed one sum",
    "what was opened": "what was revealed",
    "That judgements were right": "That validation results were right",
    "The pool's shares were": "The pool's contributions were",
    "the job's draw, in favour of seats": "the job's client sampling, in favour of clients",
}
"""The release's wording and today's, in the sentences of `proved`, `unproved` and `findings`. Nobody signs those."""
ADDED_FIELDS = dict.fromkeys(("status", "summary", "missing"), True) | {
    "organisations": {"__all__": {"one_sided_exclusions"}}
}
ADDED_SENTENCE = re.compile("What the starting model holds|the model moved|The model was left unchanged|Updates that")
"""Matches the kinds of sentence that the release did not write."""


def reword_sentence(sentence: str) -> str:
    for released, current in REWORDED_PHRASES.items():
        sentence = sentence.replace(released, current)
    return sentence


@pytest.fixture(scope="module")
def bundles_directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return golden.extract_fixture("bundles", tmp_path_factory.mktemp("bundles"))


@pytest.mark.parametrize("name", EXPECTED_AUDITS, ids=lambda name: f"{name}-bundle")
def test_a_stored_bundle_gives_the_recorded_audit(bundles_directory: Path, name: str) -> None:
    audit = verify(bundles_directory / name / "audit", roots=read_roots([bundles_directory / name / "roots.pem"]))

    assert audit.failure is None
    expected = EXPECTED_AUDITS[name]
    sentences = {key: list(map(reword_sentence, expected[key])) for key in ("proved", "unproved", "findings")}
    actual = json.loads(audit.model_dump_json(exclude=ADDED_FIELDS))
    actual |= {key: [sentence for sentence in actual[key] if not ADDED_SENTENCE.search(sentence)] for key in sentences}
    assert actual == expected | sentences
    assert audit.status == ("incomplete" if name.startswith("secret-shared") else "verified")
    assert any("does not say whether it came from the seed" in sentence for sentence in audit.unproved)
    assert audit.recomputed == audit.rounds > 0
    assert audit.model in report_page(audit)
