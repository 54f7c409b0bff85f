"""Turns a text into the word ids that the demo trains on."""

import collections
import dataclasses
import re
import unicodedata

import numpy as np

MAX_CHARACTERS = 20_000_000
MIN_WORDS = 100
MAX_CLASSES = 32_768
RARE = "<rare>"


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text as indices into its vocabulary, which has the most frequent word first."""

    name: str
    vocabulary: list[str]
    ids: np.ndarray


def load(path: str | None) -> Corpus:
    """Reads a file, or else Python's own manual. `ValueError` names the file and the cause."""
    name = "Python's language reference" if path is None else path
    words = _words(_python_manual() if path is None else _read(path))
    if not words:
        raise ValueError(f"{name} is empty. Pass a text of at least {MIN_WORDS} words.")
    if len(words) < MIN_WORDS:
        raise ValueError(
            f"{name} is too short: the demo needs {MIN_WORDS} words and marks, got {len(words)}."
        )
    vocabulary = [word for word, _ in collections.Counter(words).most_common()]
    if len(vocabulary) > MAX_CLASSES:
        vocabulary[MAX_CLASSES - 1 :] = [RARE]
    index = {word: i for i, word in enumerate(vocabulary)}
    ids = np.array([index.get(word, MAX_CLASSES - 1) for word in words], np.int32)
    return Corpus(name, vocabulary, ids)


def _words(text: str) -> list[str]:
    """The words and punctuation marks, in lower case."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    # Combining signs, such as Hindi's vowels, are part of a word, but not to `\w`.
    signs = "".join(c for c in set(text) if unicodedata.category(c).startswith("M"))
    words = re.findall(rf"[\w{signs}]+(?:'\w+)*|\S", text)
    return [word for word in words if word.isprintable()]


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8: it is binary, or in another encoding. Save it as UTF-8 text."
        ) from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"{path} is too large: the limit is {MAX_CHARACTERS:,} characters. Pass a part of it."
        )
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes: it is binary, or UTF-16. Save it as UTF-8 text.")
    return text


def _python_manual() -> str:
    """The prose of the manual that `help()` shows, without its code, tables and markup."""
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(re.split(r"\n\s*\n", "\n\n".join(topics.values())))
    prose = [p for p in paragraphs if re.match(r"\s*[A-Z][a-z]* ", p) and p.rstrip().endswith(".")]
    return re.sub(r'\(\)|["*]', "", "\n".join(prose))
