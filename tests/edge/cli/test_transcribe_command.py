"""`transcribe` on files, directories and standard input."""

import json
import shutil

from tests.edge.invocation import RUNTIME_ONLY_COMMAND, invoke_main, invoke_subprocess


def test_transcribe_needs_only_the_runtime(base_artifact, clip):
    arguments = "transcribe", base_artifact, clip.audio
    output = invoke_subprocess(*arguments, clip.audio, command=RUNTIME_ONLY_COMMAND).get_output()
    first, second = output.splitlines()
    assert first == second and "a long letter to his daughter" in first
    row = json.loads(invoke_subprocess(*arguments, "--format", "json").get_output())
    assert (row["text"], row["language"]) == (first, "en")


def test_a_directory_gives_a_file_each_and_continues_after_a_failure(
    base_artifact, clip, tmp_path, capsys
):
    input_directory, output_directory = tmp_path / "in", tmp_path / "out"
    (input_directory / "more").mkdir(parents=True)
    for name in ("a.opus", "a.OGG", "more/b.opus", ".hidden.opus"):
        shutil.copy(clip.audio, input_directory / name)
    (input_directory / "bad.wav").write_text("not audio")
    (input_directory / "notes.txt").write_text("not audio")
    arguments = "transcribe", base_artifact, input_directory
    result = invoke_main(capsys, *arguments)
    assert [bool(line) for line in result.stdout.splitlines()] == [True, True, False, True]
    assert result.status == 1 and "bad.wav" in result.stderr and "1 of 4" in result.stderr
    invoke_main(capsys, *arguments, "--format", "srt").assert_only_error("pass -o")

    output_directory.mkdir()
    (output_directory / "a.srt").write_text("edited")
    result = invoke_main(capsys, *arguments, "--format", "SRT", "-o", output_directory)
    contents = {
        str(path.relative_to(output_directory)): path.read_text()
        for path in output_directory.rglob("*.*")
    }
    assert contents.pop("a.srt") == "edited" and "--overwrite" in result.stderr
    assert contents.keys() == {"a-2.srt", "more/b.srt"} and "a long letter" in contents["a-2.srt"]
    invoke_main(capsys, *arguments, "--format", "srt", "-o", output_directory, "--overwrite")
    assert (output_directory / "a.srt").read_text() == contents["a-2.srt"]


def test_standard_input_takes_a_file_or_live_pcm(base_artifact, clip, samples):
    def transcribe_stdin(data, *options):
        return invoke_subprocess(
            "transcribe", base_artifact, *options, command=RUNTIME_ONLY_COMMAND, stdin=data
        )

    text = transcribe_stdin(clip.audio.read_bytes(), "-").get_output()
    assert "a long letter" in text
    pcm = 2 * ((samples * 32767).astype("<i2").tobytes() + bytes(64_000))
    assert transcribe_stdin(pcm, "--live").get_output() == 2 * text
    lines = transcribe_stdin(pcm, "--live", "--format", "json").get_output().splitlines()
    assert sum(json.loads(line)["final"] for line in lines) == 2 < len(lines)
    transcribe_stdin(clip.audio.read_bytes(), "--live").assert_only_error("raw 16-bit PCM")
