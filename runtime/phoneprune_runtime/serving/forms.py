"""Parse a multipart/form-data body as it arrives, with bounded memory."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from phoneprune_runtime.errors import InputError

_MAX_FIELD_COUNT = 1000
_MAX_TEXT_BYTES = 1 << 20  # of all headers and fields, without the file


@dataclass(frozen=True)
class Form:
    fields: list[tuple[str, str]]

    def get_values(self, *names: str) -> list[str]:
        """Return the non-empty values of these fields, whether or not they end in `[]`."""
        return [value for name, value in self.fields if value and name.removesuffix("[]") in names]

    def get_value(self, name: str) -> str:
        """Return the last non-empty value of a field, or an empty string."""
        values = self.get_values(name)
        return values[-1] if values else ""


async def read_form(content_type: str, body: AsyncIterator[bytes], file: IO[bytes]) -> Form:
    """Write the upload named `file` to `file`, rewind it, and return the text fields."""
    media_type, parameters = parse_options_header(content_type)
    if media_type != b"multipart/form-data":
        raise InputError("the request must be multipart/form-data, with the audio as `file`")
    if not (boundary := parameters.get(b"boundary")):
        raise InputError("invalid multipart form: its Content-Type has no boundary")
    collector = _PartCollector(file)
    try:
        parser = collector.create_parser(boundary)
        async for chunk in body:
            parser.write(chunk)
    except FormParserError as error:
        raise InputError(f"invalid multipart form: {error}") from error
    if not collector.is_complete:
        raise InputError("invalid multipart form: it ends before its closing boundary")
    if not collector.has_file:
        raise InputError("the form has no uploaded `file`")
    file.seek(0)
    return Form([(name, value.decode(errors="replace")) for name, value in collector.fields])


class _PartCollector:
    """The callbacks of `MultipartParser`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.fields: list[tuple[str, bytearray]] = []
        self.has_file = self.is_complete = False
        self._file, self._is_in_file = file, False
        self._text_bytes = 0
        self._header_name, self._header_value = bytearray(), bytearray()
        self._disposition = b""

    def create_parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._append_header_name,
                "on_header_value": self._append_header_value,
                "on_header_end": self._end_header,
                "on_headers_finished": self._start_part,
                "on_part_data": self._append_data,
                "on_end": self._end_form,
            },
        )

    def _append_text(self, buffer: bytearray, data: bytes) -> None:
        self._text_bytes += len(data)
        if self._text_bytes > _MAX_TEXT_BYTES:
            raise InputError("invalid multipart form: its fields other than `file` exceed 1 MiB")
        buffer += data

    def _append_header_name(self, data: bytes, start: int, end: int) -> None:
        self._append_text(self._header_name, data[start:end])

    def _append_header_value(self, data: bytes, start: int, end: int) -> None:
        self._append_text(self._header_value, data[start:end])

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _start_part(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        if (name := parameters.get(b"name")) is None:
            raise InputError("invalid multipart form: a part has no name")
        self._is_in_file = b"filename" in parameters
        if self._is_in_file:
            if name != b"file" or self.has_file:
                raise InputError("the form must have exactly one upload, named `file`")
            self.has_file = True
        elif len(self.fields) < _MAX_FIELD_COUNT:
            self.fields.append((name.decode(errors="replace"), bytearray()))
        else:
            raise InputError(f"invalid multipart form: it has more than {_MAX_FIELD_COUNT} fields")

    def _append_data(self, data: bytes, start: int, end: int) -> None:
        if self._is_in_file:
            self._file.write(data[start:end])
        else:
            _, value = self.fields[-1]
            self._append_text(value, data[start:end])

    def _end_form(self) -> None:
        self.is_complete = True
