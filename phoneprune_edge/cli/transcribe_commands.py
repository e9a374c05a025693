"""The commands that run an artifact: transcribe, serve and web."""

import logging
from pathlib import Path
from typing import Any

import click

from phoneprune_edge.cli.options import (
    combine_options,
    full_window_option,
    require_extra,
    threads_option,
)
from phoneprune_edge.cli.parameter_types import PATH, QuantityType, TemperatureList
from phoneprune_edge.common.progress import write_line
from phoneprune_edge.common.quantities import BYTES, SECONDS
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.decoding.options import DecodingOptions
from phoneprune_runtime.live import DEFAULT_PAUSE_SECONDS
from phoneprune_runtime.serving.limits import Limits
from phoneprune_runtime.writers import FORMATS

_FILE_ONLY_OPTIONS = ("output", "overwrite", "width", "audio_track")
_LIVE_ONLY_OPTIONS = ("sample_rate", "channels", "pause")
_PORT = click.IntRange(0, 65535)

_decoding_options = combine_options(
    click.option(
        "--language",
        multiple=True,
        help="A code or name, such as en. Repeat it to give candidates.  [default: detect it]",
    ),
    click.option("--prompt", default="", help="Preceding text, which sets style and spelling."),
    click.option("--hotwords", multiple=True, help="Names or terms to favor. May be repeated."),
    click.option(
        "--beam-size",
        default=DecodingOptions.beam_size,
        show_default=True,
        help="Number of beams; 1 is greedy search.",
    ),
    click.option(
        "--temperature",
        type=TemperatureList(),
        default=",".join(f"{value:g}" for value in DecodingOptions().temperatures),
        show_default=True,
        help="The first pass's temperature, then the fallbacks after a repetition loop.",
    ),
    click.option(
        "--vad/--no-vad", default=True, help="Skip non-speech by voice activity detection."
    ),
    click.option(
        "--batch-size",
        default=DecodingOptions.batch_size,
        show_default=True,
        help="Number of windows decoded at once.",
    ),
    threads_option,
)


@click.command()
@click.argument("artifact", type=PATH)
@click.argument("audio", type=click.Path(readable=False, allow_dash=True), nargs=-1)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="txt",
    show_default=True,
    help="Output format.",
)
@click.option("-o", "--output", type=PATH, help="Write one file per recording into this directory.")
@click.option("--overwrite", is_flag=True, help="Replace existing files in the output directory.")
@click.option(
    "--width",
    type=click.IntRange(1),
    help="Characters per subtitle line.  [default: 42, or 16 wide ones]",
)
@click.option(
    "--audio-track",
    type=click.IntRange(0),
    help="Index of the audio track, from 0.  [default: the file's default track]",
)
@click.option("--translate", is_flag=True, help="Translate the speech to English.")
@_decoding_options
@full_window_option
@click.option("--live", is_flag=True, help="Stream raw 16-bit PCM from stdin, or the microphone.")
@click.option(
    "--sample-rate", default=SAMPLE_RATE, show_default=True, help="Sample rate of live audio in Hz."
)
@click.option("--channels", default=1, show_default=True, help="Channel count of live audio.")
@click.option(
    "--pause",
    default=DEFAULT_PAUSE_SECONDS,
    show_default=True,
    help="Seconds without speech that end a live utterance.",
)
def transcribe(
    artifact: Path,
    audio: tuple[str, ...],
    output_format: str,
    live: bool,
    threads: int | None,
    **options: Any,
) -> None:
    """Transcribe recordings or live audio.

    Each AUDIO is a file, a directory, or - for standard input.
    """
    context = click.get_current_context()
    for name in _FILE_ONLY_OPTIONS if live else _LIVE_ONLY_OPTIONS:
        if context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE:
            relation = "cannot be combined with" if live else "requires"
            raise InputError(f"--{name.replace('_', '-')} {relation} --live")
        del options[name]
    if live:
        from phoneprune_edge.cli.live_transcription import transcribe_live

        with require_extra("microphone"):
            transcribe_live(Transcriber(artifact, threads), audio, output_format, **options)
        return
    from phoneprune_edge.cli.file_transcription import OutputOptions, transcribe_files

    if not audio:
        raise click.UsageError("missing AUDIO: pass a file, a directory, - or --live")
    output = OutputOptions(
        format=output_format,
        directory=options.pop("output"),
        overwrite=options.pop("overwrite"),
        subtitle_width=options.pop("width"),
    )
    transcribe_files(Transcriber(artifact, threads), audio, output, **options)


@click.command()
@click.argument("artifact", type=PATH)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=_PORT, default=8000, show_default=True, help="Port of the OpenAI API.")
@click.option(
    "--api-key",
    envvar="PHONEPRUNE_API_KEY",
    show_envvar=True,
    help="Bearer token. Required unless --host is a loopback address.",
)
@click.option("--no-http", is_flag=True, help="Serve only the Wyoming protocol.")
@click.option(
    "--wyoming",
    "wyoming_port",
    type=_PORT,
    is_flag=False,
    flag_value=10300,
    metavar="[PORT]",
    help="Also serve Wyoming, Home Assistant's protocol.  [default port: 10300]",
)
@click.option(
    "--open-wyoming",
    is_flag=True,
    help="Allow Wyoming, which has no authentication, on a non-loopback address.",
)
@_decoding_options
@click.option(
    "--max-upload",
    type=QuantityType(BYTES),
    default=f"{Limits.max_upload_bytes / 1e6:g}MB",
    show_default=True,
    help="Maximum size of a request.",
)
@click.option(
    "--max-duration",
    type=QuantityType(SECONDS),
    default=f"{Limits.max_audio_seconds / 3600:g}h",
    show_default=True,
    help="Maximum duration of a request's audio.",
)
@click.option(
    "--max-queue",
    type=click.IntRange(1),
    default=Limits.max_queued_requests,
    show_default=True,
    help="Maximum number of uploaded requests that are queued or running.",
)
def serve(
    artifact: Path,
    host: str,
    port: int,
    api_key: str | None,
    no_http: bool,
    wyoming_port: int | None,
    open_wyoming: bool,
    max_upload: float,
    max_duration: float,
    max_queue: int,
    threads: int | None,
    **defaults: Any,
) -> None:
    """Serve OpenAI's audio API, and Wyoming. The decoding options are each request's defaults."""
    with require_extra("serve"):
        from phoneprune_runtime.serving.log import LOGGER
        from phoneprune_runtime.serving.server import run_server
        from phoneprune_runtime.serving.service import Service

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    LOGGER.addHandler(handler)
    # It would log each malformed form a second time, without a rate limit.
    logging.getLogger("python_multipart").addHandler(logging.NullHandler())
    limits = Limits(
        max_upload_bytes=max_upload, max_audio_seconds=max_duration, max_queued_requests=max_queue
    )
    run_server(
        Service(Transcriber(artifact, threads), artifact.resolve().name, limits, **defaults),
        host=host,
        http_port=None if no_http else port,
        wyoming_port=wyoming_port,
        api_key=api_key,
        open_wyoming=open_wyoming,
        on_listening=write_line,
    )


@click.command()
@click.argument("artifact", type=PATH)
@click.option("--port", type=_PORT, default=8080, show_default=True, help="Port to listen on.")
def web(artifact: Path, port: int) -> None:
    """Serve a page on loopback that runs ARTIFACT in the browser."""
    from phoneprune_edge.hosts.web_server import serve_page

    serve_page(artifact, port)
