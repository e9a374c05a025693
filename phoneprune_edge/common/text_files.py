"""Read user-supplied text files in any Unicode encoding."""

import io
import json
from pathlib import Path

from phoneprune_runtime.errors import InputError


def read_text(path: Path) -> str:
    """Decode `path` as UTF-8 or UTF-16, with universal newlines.

    A legacy encoding raises `InputError`, because it cannot be detected reliably.
    """
    content = path.read_bytes()
    encoding = json.detect_encoding(content)  # from the BOM, or the pattern of null bytes
    try:
        return io.StringIO(content.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
