"""The HTTP routes, and the mapping of errors to status codes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer

from lifelong import progress
from lifelong.core.inference import InferenceOptions
from lifelong.data.output import iter_records
from lifelong.data.schema import ColumnSelection
from lifelong.errors import CheckFailedError, LifelongError, ModelFormatError, ResourceError
from lifelong.serve.batching import PredictionJob, Predictor, create_jobs
from lifelong.serve.editing import create_editing_router
from lifelong.serve.middleware import AccessMiddleware
from lifelong.serve.parsing import BoundedRoute
from lifelong.serve.schemas import ErrorResponse, HealthResponse, PredictRequest, PredictResponse, create_json_response
from lifelong.serve.served_model import ServedModel
from lifelong.storage.manifest import DEFAULT_MAX_DROP, VersionInfo

_MAX_INLINE_TEXT_LENGTH = 4096  # characters, which take less time to parse than to hand to another thread


async def _handle_error(request: Request, error: Exception) -> Response:
    """Respond with 5xx if the server is at fault, 409 for a failed check, and 422 for other errors of a request."""
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        location = ".".join(str(part)[:60] for part in first_error["loc"])
        return create_json_response({"detail": f"{location}: {first_error['msg']}"}, 422)
    if isinstance(error, ResourceError | ModelFormatError):
        progress.logger.error(f"{request.method} {request.url.path} failed. {error}")
        return create_json_response({"detail": str(error)}, 503 if isinstance(error, ResourceError) else 500)
    return create_json_response({"detail": str(error)}, 409 if isinstance(error, CheckFailedError) else 422)


def create_app(
    served: ServedModel,
    *,
    token: str | None,
    allow_learning: bool,
    max_body_bytes: int,
    check_path: Path | None = None,
    max_drop: float = DEFAULT_MAX_DROP,
) -> FastAPI:
    """Create the application. Its shutdown stops the reloading of `served`."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        served.stop_polling()

    app = FastAPI(
        title="lifelong",
        version=version("lifelong"),
        lifespan=lifespan,
        redoc_url=None,
        responses={status_code: {"model": ErrorResponse} for status_code in (400, 401, 409, 413, 422, 500, 503)},
        exception_handlers={LifelongError: _handle_error, RequestValidationError: _handle_error},
    )
    app.router.route_class, predictor = BoundedRoute, Predictor()
    app.add_middleware(AccessMiddleware, token=token, max_body_bytes=max_body_bytes)
    # This only declares the scheme in the OpenAPI document. `AccessMiddleware` verifies the token.
    security = [Depends(HTTPBearer(auto_error=False))] if token else []

    # A route's `name` determines its OpenAPI operation ID, which generated clients depend on.
    @app.get("/health", name="health")
    async def get_health() -> HealthResponse:
        """Return the server's status and the version of the loaded model."""
        current = served.current
        return HealthResponse(status="ok" if current.model.registry.labels else "empty", version=current.checksum)

    @app.get("/info", name="info", dependencies=security, response_model=dict[str, Any])
    async def get_info() -> Response:
        """Describe the model, as `lifelong info --json` does."""
        return create_json_response(served.current.info)

    @app.get("/history", name="history", dependencies=security, response_model=list[VersionInfo])
    async def get_history() -> Response:
        """List the kept versions, as `lifelong history --json` does."""
        return create_json_response(served.current.history)

    @app.post("/predict", name="predict", dependencies=security, response_model=PredictResponse)
    async def predict_rows(body: PredictRequest) -> Response:
        """Predict each input."""
        model, selection = served.current.model, ColumnSelection(task=body.task)
        if not model.registry.row_count:
            raise HTTPException(409, "The model has no rows, because all of them have been undone or erased.")
        schema = model.require_encoder().schema
        InferenceOptions(body.unknown_rate, min_confidence=body.min_confidence).validate_for_model(model)

        def parse_request() -> list[PredictionJob]:
            return create_jobs(model, body.create_source(schema), selection, body.unknown_rate)

        is_small = body.texts and len(body.texts) + sum(map(len, body.texts)) <= _MAX_INLINE_TEXT_LENGTH
        jobs = parse_request() if is_small else await run_in_threadpool(parse_request)
        results = [replace(result, min_confidence=body.min_confidence) for result in await predictor.run_jobs(jobs)]
        header, *rows = iter_records(predictions.columns(body.top) for predictions in results)
        return create_json_response({"predictions": [dict(zip(header, row, strict=True)) for row in rows]})

    if allow_learning:
        app.include_router(create_editing_router(served, check_path, max_drop), dependencies=security)
    return app
