"""An error as a status and a body, in OpenAI's shape or in Anthropic's."""

from dataclasses import dataclass

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from treadle.chat.conversation import ContextTooLong, LimitReached
from treadle.errors import RunError
from treadle.gateway.bodies import Json

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 500: "api_error"}


@dataclass(frozen=True)
class Refusal:
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @staticmethod
    def of(error: Exception) -> "Refusal":
        if isinstance(error, HTTPException):
            return Refusal(error.status_code, error.detail)
        if isinstance(error, ValidationError):
            first = error.errors(include_input=False)[0]
            unknown = first["type"] == "extra_forbidden"
            problem = "This parameter, or this value of it, is not supported" if unknown else first["msg"][:400]
            place = ".".join(map(str, first["loc"]))[:200]
            return Refusal(400, f"{place or 'The body'}: {problem}.", place.partition(".")[0] or None)
        if isinstance(error, LimitReached):
            return Refusal(400, str(error), code="episode_limit")
        if isinstance(error, ContextTooLong):
            return Refusal(400, str(error), code="context_length_exceeded")
        return Refusal(500 if isinstance(error, RunError) else 400, str(error))

    def for_openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        error = {"type": _ANTHROPIC_TYPES.get(self.status, "invalid_request_error"), "message": self.message}
        return {"type": "error", "error": error | ({"code": self.code} if self.code else {})}
