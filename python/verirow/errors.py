"""The package's exceptions."""


class RequestError(ValueError):
    """A request, an update or a model was refused. An `LLM` that raised this is still usable.

    Attributes:
        status: The HTTP status that the server would send.
        param: The field that caused the error, if one did.
        code: The server's error code, such as `context_length_exceeded`.
        index: The position of the refused item among the call's prompts or bodies.
    """

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.index: int | None = None


class EngineError(RuntimeError):
    """The engine failed, was closed, or belongs to another process."""


def _of_status(status: int, message: str, param: str | None, code: str | None) -> Exception:
    """The extension module makes its exceptions with this."""
    if status >= 500:
        return EngineError(message)
    return RequestError(message, status=status, param=param, code=code)


def _invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"`{param}` {problem}.", param=param)
