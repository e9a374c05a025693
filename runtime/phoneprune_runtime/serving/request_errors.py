"""Map every failure to an HTTP status, an error code and a message for the client."""

import errno

from phoneprune_runtime.errors import InputError, is_out_of_memory

_DESCRIPTOR_ERRNOS = (errno.EMFILE, errno.ENFILE)

INVALID_REQUEST = "invalid_request"
OUT_OF_MEMORY = "out_of_memory"


class RequestError(InputError):
    """A failed request, with the HTTP status and the error code of its response."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def classify_error(error: Exception) -> RequestError:
    """Convert `error` for the client, who must not see the text of an unexpected exception."""
    if isinstance(error, RequestError):
        return error
    if is_out_of_memory(error):
        message = "the server is out of memory: retry later, or with shorter audio"
        return RequestError(503, OUT_OF_MEMORY, message)
    if isinstance(error, OSError) and error.errno in _DESCRIPTOR_ERRNOS:
        return RequestError(503, "overloaded", "the server is out of file descriptors: retry later")
    if isinstance(error, InputError):
        return RequestError(400, INVALID_REQUEST, str(error))
    return RequestError(
        500, "internal_error", "internal server error: the server's log has the cause"
    )
