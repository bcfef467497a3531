"""Text datasets for next-word prediction, with one client per user."""

import gzip
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.common.errors import UserError
from fedloom.data.samples import Samples, SampleSchema
from fedloom.data.tokenisation import END_TOKEN, IGNORED_LABEL, RESERVED_WORDS, UNKNOWN_TOKEN, split_words
from fedloom.job import DataSettings

_AUTHOR_DIRECTORY = "shard_by_author"


def load_text_dataset(settings: DataSettings, path: Path) -> tuple[SampleSchema, list[Samples]]:
    """Return the schema and one `Samples` for each of the `settings.clients` users with the most words.

    A user's posts are concatenated in file order and split into sequences of `settings.sequence_length` tokens.
    """
    words_by_user: dict[str, list[str]] = defaultdict(list)
    for user, post in _read_posts(path):
        if words := split_words(post):
            words_by_user[user] += [*words, RESERVED_WORDS[END_TOKEN]]
    selected_users = sorted(words_by_user, key=lambda user: (-len(words_by_user[user]), user))[: settings.clients]
    if len(selected_users) < settings.clients:
        raise UserError(f"{path} holds text by {len(selected_users):,} users. Lower data.clients, or add users.")
    streams = [words_by_user[user] for user in sorted(selected_users)]
    counts = Counter(word for stream in streams for word in stream if word != RESERVED_WORDS[END_TOKEN])
    vocabulary = (*RESERVED_WORDS, *sorted(counts, key=lambda word: (-counts[word], word)))[: settings.vocabulary]
    token_by_word = {word: token for token, word in enumerate(vocabulary)}
    length = settings.sequence_length
    schema = SampleSchema(
        shape=(length,), dtype="int64", class_count=1, vocabulary_size=len(vocabulary), vocabulary=vocabulary
    )
    return schema, [
        _split_into_sequences([token_by_word.get(word, UNKNOWN_TOKEN) for word in stream], length) for stream in streams
    ]


def _split_into_sequences(stream: list[int], length: int) -> Samples:
    padding = [UNKNOWN_TOKEN] * (-len(stream) % length)
    inputs, labels = (np.array(part + padding).reshape(-1, length) for part in ([END_TOKEN, *stream[:-1]], stream))
    return Samples(inputs, np.where(labels == UNKNOWN_TOKEN, IGNORED_LABEL, labels))


def _read_posts(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (user, text) from JSON Lines files, or from the FLD paper's Reddit directory.

    That directory has one file per author, with one JSON string per line.
    """
    author_directory = path if path.name == _AUTHOR_DIRECTORY else path / _AUTHOR_DIRECTORY
    if author_directory.is_dir():
        files = sorted(file for file in author_directory.iterdir() if file.is_file() and not file.name.startswith("."))
    else:
        files = sorted([*path.glob("*.jsonl"), *path.glob("*.jsonl.gz")]) if path.is_dir() else [path]
    if not files:
        raise UserError(
            f"data.path: {path.absolute()} holds no .jsonl, .jsonl.gz or {_AUTHOR_DIRECTORY}. Specify the text files."
        )
    for file in files:
        for line_number, post in _read_json_lines(file):
            if isinstance(post, dict):
                post = {name.lower(): value for name, value in post.items()}
                user, text = post.get("user", post.get("author")), post.get("text", post.get("body"))
            else:
                user, text = file.name if file.parent == author_directory else None, post
            if not isinstance(user, str | int) or not isinstance(text, str):
                raise UserError(f'{file}, line {line_number}: no user and text. Write {{"user": "…", "text": "…"}}.')
            yield str(user), text


def _read_json_lines(file: Path) -> Iterator[tuple[int, Any]]:
    line_number = 0
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as lines:
            for line_number, line in enumerate(lines, 1):
                if content := line.decode("utf-8-sig").strip():
                    yield line_number, json.loads(content)
    except ValueError as error:
        raise UserError(f"{file}, line {line_number}: this is not JSON in UTF-8. Put one post on each line.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {file} ({error}). Check data.path.") from error
