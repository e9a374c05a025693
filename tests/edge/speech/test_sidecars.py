"""Corpora without a manifest, whose labels are in sidecar files."""

import numpy as np
import pytest
import soundfile

from phoneprune_edge.phonetics.alignment import write_alignment
from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.speech.utterances import read_utterances
from phoneprune_runtime import InputError
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.languages import UNDETERMINED
from tests.edge.speech.corpus_files import write_files
from tests.tiny_models import make_aligned_words


def test_librispeech_layout_gives_text_and_speaker(tmp_path):
    files = {"19/198/19-198-0001.flac": "", "19/198/19-198.trans.txt": "19-198-0001 A  TALE\n"}
    assert read_corpora([write_files(tmp_path, files)]) == [
        Clip(tmp_path / "19/198/19-198-0001.flac", "en", "A TALE", "19")
    ]


def test_timit_layout_gives_arpabet_phones_with_merged_closures(tmp_path):
    phones = ["h#", "l", "ae", "dx", "axr", "tcl", "t", "ay", "dcl"]
    files = {
        "DR1/FCJF0/SA1.WAV.wav": "",
        "DR1/FCJF0/SA1.TXT": "0 14400 Ladder tied.\n",
        "DR1/FCJF0/SA1.WRD": "1600 8000 ladder\n8000 14400 tied\n",
        "DR1/FCJF0/SA1.PHN": "".join(
            f"{index * 1600} {(index + 1) * 1600} {phone}\n" for index, phone in enumerate(phones)
        ),
    }
    audio_path = write_files(tmp_path, files) / "DR1/FCJF0/SA1.WAV"
    soundfile.write(audio_path, np.zeros(14400), SAMPLE_RATE, format="NIST")
    (clip,) = read_corpora([tmp_path])
    assert (clip.language, clip.text, clip.speaker) == ("en", "Ladder tied.", "FCJF0")
    ladder, tied = next(read_utterances(clip)).words
    assert [phone.label for phone in ladder.phones] == ["L", "AE1", "D", "ER0"]
    assert [(phone.label, phone.start, phone.end) for phone in tied.phones] == [
        ("T", 0.5, 0.7),
        ("AY1", 0.7, 0.8),
        ("D", 0.8, 0.9),
    ]


def test_audio_directory_uses_lab_and_textgrid_sidecars(tmp_path):
    files = {"ann/a.wav": "", "ann/a.lab": "닭\n숲", "ann/b.MP3": "", "c.m4a": "", "._c.m4a": ""}
    textgrid_path = write_files(tmp_path, files) / "ann/b.TextGrid"
    write_alignment(make_aligned_words(2), 1, textgrid_path)
    (tmp_path / "c").mkdir()
    (tmp_path / "ann" / "loop").symlink_to(tmp_path)
    assert read_corpora([tmp_path]) == [
        Clip(tmp_path / "c.m4a", UNDETERMINED),
        Clip(tmp_path / "ann/a.wav", UNDETERMINED, "닭 숲", "ann"),
        Clip(tmp_path / "ann/b.MP3", UNDETERMINED, "latter ladder", "ann", textgrid_path),
    ]
    (tmp_path / "ann/a.lab").write_bytes("닭".encode("cp949"))
    with pytest.raises(InputError, match=r"a\.lab is not UTF-8 text: save it"):
        read_corpora([tmp_path])
