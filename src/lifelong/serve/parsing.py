"""JSON parsing of request bodies, in bounded memory and outside the event loop."""

import json
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import numpy as np
from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

from lifelong.data.source import CHUNK_SIZE
from lifelong.serve.schemas import MAX_CELL_COUNT

_MAX_CONTAINER_COUNT = 3 * CHUNK_SIZE + 16  # each row, one vector in it, and its list of labels
_MAX_VALUE_COUNT = MAX_CELL_COUNT + _MAX_CONTAINER_COUNT
_MAX_INLINE_BYTES = 16_384


def parse_body(body: bytes) -> Any:
    """Parse `body`, unless it has more values than a valid request. Each takes many times its length in memory."""
    characters = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    structure = characters[~np.logical_xor.accumulate(characters == ord('"'))].tobytes()  # all that is outside strings
    if structure.count(b"[") + structure.count(b"{") > _MAX_CONTAINER_COUNT:
        raise HTTPException(
            422, f"The request has too many lists and objects. The limit is {CHUNK_SIZE:,} rows of single values."
        )
    if structure.count(b",") >= _MAX_VALUE_COUNT:
        raise HTTPException(422, f"The request has too many values. The limit is {MAX_CELL_COUNT:,} cells.")
    return json.loads(body.decode("utf-8-sig"))


class _BoundedRequest(Request):
    async def json(self) -> Any:
        body = await self.body()
        return parse_body(body) if len(body) <= _MAX_INLINE_BYTES else await run_in_threadpool(parse_body, body)


class BoundedRoute(APIRoute):
    """A route that reads its body with `parse_body`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle_bounded_request(request: Request) -> Response:
            return await handle_request(_BoundedRequest(request.scope, request.receive))

        return handle_bounded_request
