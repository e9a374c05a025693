"""Labels in sidecar files, in the layouts of LibriSpeech, TIMIT and Montreal Forced Aligner."""

import re
from collections.abc import Sequence
from pathlib import Path

from phoneprune_edge.common.text_files import read_text
from phoneprune_edge.phonetics.alignment import read_transcript
from phoneprune_edge.speech.clips import Clip
from phoneprune_runtime.languages import UNDETERMINED


def read_sidecar_clips(
    audio_paths: Sequence[Path], sibling_paths: Sequence[Path], speaker: str | None
) -> list[Clip]:
    """Return a clip for each of `audio_paths`, with its text and alignment in `sibling_paths`."""
    siblings = {path.name.lower(): path for path in sibling_paths}  # TIMIT and Windows use capitals
    librispeech_texts = _read_librispeech_transcripts(siblings)
    clips = []
    for path in audio_paths:
        stem = path.stem.lower()
        textgrid_path = siblings.get(f"{stem}.textgrid")
        text_path = siblings.get(f"{stem}.lab") or siblings.get(f"{stem}.txt")
        text = " ".join(read_text(text_path).split()) if text_path else ""
        if path.stem in librispeech_texts:
            speaker_id = path.stem.split("-")[0]
            clips.append(Clip(path, "en", librispeech_texts[path.stem], speaker_id, textgrid_path))
        elif timit_phone_path := siblings.get(f"{stem}.phn"):
            text = re.sub(r"^\d+ \d+ ", "", text)  # TIMIT prefixes the sample range
            clips.append(Clip(path, "en", text or None, speaker, timit_phone_path))
        else:
            if not text and textgrid_path:
                text = read_transcript(textgrid_path)
            clips.append(Clip(path, UNDETERMINED, text or None, speaker, textgrid_path))
    return clips


def _read_librispeech_transcripts(paths_by_name: dict[str, Path]) -> dict[str, str]:
    """Return the text of each utterance ID in the *.trans.txt files."""
    texts = {}
    for name, path in paths_by_name.items():
        if name.endswith(".trans.txt"):
            for line in read_text(path).split("\n"):
                if fields := line.split():
                    texts[fields[0]] = " ".join(fields[1:])
    return texts
