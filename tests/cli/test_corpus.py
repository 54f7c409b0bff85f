"""Reading the demo's text."""

import unicodedata

import pytest

from jaxce._cli import corpus, main

TEXT = "Le café d'Émile est fermé.\nLe thé, non!\n" * 20
WORDS = ["le", "café", "d'émile", "est", "fermé", ".", "le", "thé", ",", "non", "!"] * 20


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace(" ", "\xa0"),
        TEXT.replace("'", "\u2019"),
        unicodedata.normalize("NFD", TEXT),
        TEXT + "\x1a",
    ],
    ids=["plain", "BOM", "CRLF", "no-break spaces", "curly quotes", "decomposed", "DOS ending"],
)
def test_the_same_text_saved_differently_gives_the_same_words(tmp_path, text):
    (tmp_path / "text").write_bytes(text.encode())
    loaded = corpus.load(str(tmp_path / "text"))
    assert [loaded.vocabulary[i] for i in loaded.ids] == WORDS
    assert sorted(loaded.vocabulary) == sorted(set(WORDS))


def test_combining_signs_stay_in_their_word(tmp_path):
    (tmp_path / "text").write_text("नमस्ते दुनिया " * 50, encoding="utf-8")
    assert corpus.load(str(tmp_path / "text")).vocabulary == ["नमस्ते", "दुनिया"]


def test_the_rarest_words_of_a_huge_vocabulary_share_a_class(tmp_path):
    (tmp_path / "text").write_text(" ".join(map(str, range(40_000))) + " 39999")
    loaded = corpus.load(str(tmp_path / "text"))
    assert len(loaded.vocabulary) == 32_768
    assert [loaded.vocabulary[i] for i in loaded.ids[[0, -3, -1]]] == ["0", "<rare>", "39999"]


def test_the_default_text_is_english():
    loaded = corpus.load(None)
    assert loaded.vocabulary[0] == "the" and len(loaded.vocabulary) > 2000


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.write_text(""), "empty"),
        (lambda path: path.write_text(" \n\n"), "empty"),
        (lambda path: path.write_text("To be, or not"), "too short"),
        (lambda path: path.write_text(TEXT, "cp1252"), "not UTF-8"),
        (lambda path: path.write_text(TEXT, "utf-16"), "not UTF-8"),
        (lambda path: path.write_text("plain words " * 99, "utf-16-le"), "UTF-16"),
        (lambda path: path.write_bytes(bytes(range(256)) * 9), "binary"),
        (lambda path: path.write_bytes(bytes(999)), "binary"),
        (lambda path: path.write_text("a" * 20_000_001), "too large: the limit is 20,000,000"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it_and_the_cause(tmp_path, capsys, make, cause):
    make(path := tmp_path / "input.txt")
    assert main(["demo", "--text", str(path), "--json"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1
    assert str(path) in err and cause in err.replace(str(path), "")
