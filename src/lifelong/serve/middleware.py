"""Authentication, host validation and the body size limit, which all apply before a request is parsed."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lifelong.serve import LOOPBACK_HOSTS

_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")


class AccessMiddleware:
    """Requires the bearer token or, if there is none, a loopback Host header. Rejects oversized bodies."""

    def __init__(self, app: ASGIApp, token: str | None, max_body_bytes: int) -> None:
        self.app, self.token, self.max_body_bytes = app, token, max_body_bytes

    def _create_size_error(self) -> HTTPException:
        return HTTPException(413, f"The request body exceeds the limit of {self.max_body_bytes:,} bytes.")

    def _find_header_error(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        if self.token:
            received, expected = headers.get("authorization", "").encode("latin-1"), f"Bearer {self.token}".encode()
            if scope["path"] not in _PUBLIC_PATHS and not secrets.compare_digest(received, expected):
                return HTTPException(401, "The bearer token is missing or invalid.", {"WWW-Authenticate": "Bearer"})
        elif not _is_loopback(headers.get("host", "")):  # prevents DNS rebinding by a web page
            return HTTPException(400, "The Host header must be a loopback address, because the server has no token.")
        return self._create_size_error() if int(headers.get("content-length", 0)) > self.max_body_bytes else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        byte_count = 0

        async def receive_with_limit() -> Message:  # a chunked body has no Content-Length
            nonlocal byte_count
            message = await receive()
            byte_count += len(message.get("body", b""))
            if byte_count > self.max_body_bytes:
                raise self._create_size_error()
            return message

        error = self._find_header_error(scope) if scope["type"] == "http" else None
        app = JSONResponse({"detail": error.detail}, error.status_code, error.headers) if error else self.app
        await app(scope, receive_with_limit, send)


def _is_loopback(host: str) -> bool:
    try:
        return urlsplit(f"//{host}").hostname in LOOPBACK_HOSTS
    except ValueError:
        return False
