"""Contrast tables and triphone patterns."""

import json

import pytest

from phoneprune_edge.phonetics.contrasts import Triphone, list_triphones, load_contrast_tables
from phoneprune_runtime import InputError

TABLES = load_contrast_tables()


def test_tables_cover_the_phone_sets_of_montreal_forced_aligner(real_speech):
    inventories = json.loads((real_speech / "mfa-phones.json").read_bytes())
    for name, labels in inventories.items():
        table = TABLES[{"eng": "en", "kor": "ko", "jap": "ja"}[name[:3]]]
        unmapped = {p for p in labels if table.get_phoneme(p) not in table.phonemes.values()}
        assert unmapped <= {"ʔ"}


@pytest.mark.parametrize(
    ("language", "phones", "expected"),
    [
        ("en", "W AO1 T ER0", {"flapped t"}),
        ("en", "p aa1 r t iy0", {"flapped t"}),
        ("en", "w ɑ t ɚ", {"flapped t"}),
        ("en", "AH0 T AE1 K", {"unreleased k"}),
        ("ko", "k o ɡ i", {"initial lax k", "voiced k"}),
        ("ko", "k o k i", {"initial lax k", "voiced k"}),
        ("ko", "ɕʰ i k̚", {"palatal s", "unreleased k"}),
        ("ja", "ts ɨ̥ c i", {"affricated t", "devoiced u"}),
        ("ja", "ɡ a kː oː", {"geminate k", "final long o"}),
    ],
)
def test_target_patterns_match_arpabet_and_ipa(language, phones, expected):
    table, triphones = TABLES[language], list_triphones(phones.split())
    matched_names = {
        contrast.name
        for contrast in table.contrasts
        if any(table.matches_pattern(contrast.target, triphone) for triphone in triphones)
    }
    assert matched_names == expected


def test_user_files_extend_a_table_or_add_a_language(tmp_path):
    entry = '[contrasts.custom]\ntarget = "front x *"\nreference = "* x *"\ndistractor = "* ʃ *"\n'
    (tmp_path / "en.toml").write_text(f'language = "en"\n{entry}', "utf-8-sig", newline="\r\n")
    (tmp_path / "de.toml").write_text(
        f'language = "de"\n[phonemes]\nx = "ç"\n[classes]\nfront = "i* e*"\n{entry}', "utf-8"
    )
    tables = load_contrast_tables(sorted(tmp_path.iterdir()))
    assert tables["en"].contrasts[:-1] == TABLES["en"].contrasts
    assert tables["de"].matches_pattern(tables["de"].contrasts[0].target, Triphone("iː", "ç", "#"))
    assert not tables["de"].matches_pattern(
        tables["de"].contrasts[0].target, Triphone("a", "x", "#")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("language = de", "not valid TOML"),
        ("[classes]", "has no language key"),
        ('language = "de"\n[custom]', "'custom' is not a valid section"),
        ('language = "de"\n[classes]\nfront = ["i"]', "one string"),
        ('language = "de"\n[contrasts.a]\ntarget = "* x *"', "exactly target, reference"),
        ('language = "de"\n[contrasts.a]\ntarget="x"\nreference=""\ndistractor=""', "before phone"),
    ],
)
def test_invalid_table_is_reported_with_its_path(tmp_path, text, message):
    (tmp_path / "de.toml").write_text(text)
    with pytest.raises(InputError, match=rf"de\.toml.*{message}"):
        load_contrast_tables([tmp_path / "de.toml"])
