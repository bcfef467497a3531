import gzip
import json

import pytest

import fedloom
from fedloom import UserError
from fedloom.data.tokenisation import IGNORED_LABEL
from fedloom.experiments.hosting.service_configs import build_hosted_job_spec
from fedloom.experiments.setup import set_up_experiment
from tests.learning.factories import make_tiny_job, write_file

POSTS = {
    "ann": ["The cat sat on the mat."] * 30,
    "bob": ["A dog ran; it didn’t stop!"] * 30 + ["zebra"],
    "cy": ["Birds sing"] * 30,
    "quiet": ["hello"],
}
LINES = "\n".join(json.dumps({"user": user, "text": text}) for user, posts in POSTS.items() for text in posts)


def make_text_job(path, **changes):
    data = {"dataset": "text", "path": str(path), "clients": 3, "sequence_length": 8, "vocabulary": 15}
    return make_tiny_job(data=data, model__name="lstm", **changes)


def test_every_format_gives_the_same_clients(tmp_path):
    for user, posts in POSTS.items():
        write_file(tmp_path / "reddit/shard_by_author" / user, "\n".join(map(json.dumps, posts)))
    write_file(tmp_path / "zipped/all.jsonl.gz", gzip.compress(LINES.encode()))
    write_file(tmp_path / "windows.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n"))
    digests = {
        set_up_experiment(make_text_job(tmp_path / name)).compute_inputs_digest()
        for name in ("reddit", "zipped", "windows.jsonl")
    }
    assert len(digests) == 1


def test_each_client_is_one_user_and_rare_words_are_ignored_labels(tmp_path):
    experiment = set_up_experiment(make_text_job(write_file(tmp_path / "posts.jsonl", LINES)))
    words, ann = experiment.schema.vocabulary, experiment.clients[0]
    assert len(words) == 15 and "didn't" in words and not {"zebra", "hello"} & set(words)
    assert " ".join(words[token] for token in ann.inputs[0]) == "<end> the cat sat on the mat <end>"
    assert (ann.labels[0, :-1] == ann.inputs[0, 1:]).all()
    assert (experiment.test.labels == IGNORED_LABEL).any()
    assert "cat" not in build_hosted_job_spec(experiment).model_dump_json().replace("categ", "")


def test_the_lstm_learns_the_next_word(tmp_path):
    settings = make_text_job(
        write_file(tmp_path / "posts.jsonl", LINES), train__optimiser="adam", train__learning_rate=0.004
    )
    result = fedloom.simulate(fedloom.load_job(settings, {"train.steps": 6, "rounds": 7}), tmp_path / "out", workers=1)
    assert result.rounds[-1].accuracy > 0.6
    rows = fedloom.predict(tmp_path / "out/exported.safetensors", write_file(tmp_path / "prompts.txt", "\nThe cat\n"))
    assert [(row["line"], row["prediction"]) for row in rows] == [(2, "sat")]


@pytest.mark.parametrize(
    ("content", "changes", "cause"),
    [
        ('{"user": "a", "text": "b"}\n{"user": "a"', {}, "line 2: this is not JSON"),
        ('{"name": "a", "text": "b"}', {}, "line 1: no user and text"),
        ('{"user": "a", "text": "b"}', {}, "text by 1 users"),
        (LINES, {"pool__alpha": 0.1}, "pool.alpha needs classes"),
    ],
    ids=range(4),
)
def test_invalid_text_data_is_reported_with_its_cause(content, changes, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        set_up_experiment(make_text_job(write_file(tmp_path / "posts.jsonl", content), **changes))
