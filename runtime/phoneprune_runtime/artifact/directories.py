"""Versioned output directories, whose JSON header lists each file with its size and checksum."""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from phoneprune_runtime.errors import InputError, get_first_line

# What macOS, Windows, KDE and Synology's indexer create in a directory automatically.
_OS_METADATA = re.compile(
    r"\.DS_Store|\._.*|\.AppleDouble|\.localized|Icon\r|__MACOSX"
    r"|(eh)?Thumbs(_vista)?\.db(:encryptable)?|desktop\.ini|.*:Zone\.Identifier"
    r"|\.directory|@eaDir",
    re.IGNORECASE,
)
_READ_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class DirectoryFormat:
    """One kind of output directory, such as an artifact or a pruned checkpoint."""

    kind: str
    header_name: str  # the header's file name
    version: int  # the version that `write_header` writes
    older_versions: tuple[int, ...] = ()  # those that `read_header` accepts as well

    def write_header(self, directory: Path, fields: dict[str, Any]) -> None:
        """Write `fields`, and the size and checksum of each file that `directory` holds."""
        names = (name for name in list_entries(directory) if name != self.header_name)
        content = {**fields, "files": {name: _describe_file(directory / name) for name in names}}
        header = {
            "format": self._format_name,
            "version": self.version,
            **content,
            "crc32": _compute_json_checksum(content),
        }
        text = json.dumps(header, indent=1) + "\n"
        (directory / self.header_name).write_text(text, encoding="utf-8")

    def read_header(self, directory: Path, *, verify_files: bool = True) -> dict[str, Any]:
        """Verify the version and the checksums, and return the `fields` of `write_header`.

        Without `verify_files`, only the header's own checksum is verified.
        """
        header = self._parse_header(directory)
        version = header.pop("version", None)
        if version not in (self.version, *self.older_versions):
            raise InputError(
                f"{directory} has {self.kind} format version {version}, and this release reads "
                f"version {self.version}: upgrade phoneprune-edge"
            )
        expected_checksum = header.pop("crc32", None)
        if _compute_json_checksum(header) != expected_checksum:
            reason = f"{self.header_name} does not match its checksum"
            raise self.make_damage_error(directory, reason)
        for name, expected in header.pop("files").items():
            if not verify_files or is_os_metadata(name):  # an earlier release may have listed one
                continue
            if not (directory / name).is_file():
                raise self.make_damage_error(directory, f"{name} is missing")
            if _describe_file(directory / name) != expected:
                raise self.make_damage_error(directory, f"{name} does not match its checksum")
        return header

    def get_owned_files(self, directory: Path) -> set[str]:
        """Return the names of the header and the files that it lists; none if it is invalid."""
        try:
            return {self.header_name, *self._parse_header(directory)["files"]}
        except InputError:
            return set()

    def find_modified_files(self, directory: Path) -> list[str]:
        """Return the listed files that exist and do not match their size or checksum."""
        if not self.get_owned_files(directory):
            return []
        return [
            name
            for name, expected in self._parse_header(directory)["files"].items()
            if (directory / name).is_file()
            and not is_os_metadata(name)
            and _describe_file(directory / name) != expected
        ]

    def make_damage_error(self, directory: Path, reason: str) -> InputError:
        return InputError(
            f"the {self.kind} {directory} is damaged ({reason}): copy or create it again"
        )

    @property
    def _format_name(self) -> str:
        return f"phoneprune-edge {self.kind}"

    def _parse_header(self, directory: Path) -> dict[str, Any]:
        path = directory / self.header_name
        if not directory.exists():
            raise InputError(f"{directory} does not exist")
        if not path.is_file():
            raise InputError(
                f"{directory} is not a {self._format_name}: it has no {self.header_name}"
            )
        try:
            header = json.loads(path.read_bytes())
        except ValueError as error:
            reason = f"{self.header_name}: {get_first_line(error)}"
            raise self.make_damage_error(directory, reason) from error
        if not isinstance(header, dict) or header.pop("format", None) != self._format_name:
            raise InputError(
                f"{directory} is not a {self._format_name}: its {self.header_name} has a different "
                "format"
            )
        if not isinstance(header.get("files"), dict):
            raise self.make_damage_error(directory, f"{self.header_name} lists no files")
        return header


def _compute_json_checksum(content: dict[str, Any]) -> int:
    """Return a CRC-32 that does not depend on formatting, such as line endings or key order."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _describe_file(path: Path) -> dict[str, int]:
    """Return the file's entry in a header."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return {"bytes": path.stat().st_size, "crc32": checksum}


def is_os_metadata(relative_path: str | Path) -> bool:
    """Return whether the path is, or lies inside, a file manager's entry such as `.DS_Store`."""
    return any(map(_OS_METADATA.fullmatch, Path(relative_path).parts))


def list_entries(directory: Path) -> Iterator[str]:
    """Yield the files at any depth and the empty directories, without OS metadata."""
    for path in sorted(directory.iterdir()):
        if is_os_metadata(path.name):
            continue
        children = list(list_entries(path)) if path.is_dir() and not path.is_symlink() else []
        if children:
            yield from (f"{path.name}/{name}" for name in children)
        else:
            yield path.name


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` to a temporary file and rename it, so that `path` is never incomplete."""
    with TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        temporary_path = Path(temporary_directory, "text")
        temporary_path.write_text(text, "utf-8", errors="replace")
        temporary_path.replace(path)


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files at any depth, without OS metadata."""
    return sum(
        path.stat().st_size
        for path in directory.rglob("*")
        if not is_os_metadata(path.relative_to(directory)) and path.is_file()
    )
