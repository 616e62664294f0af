"""The routes that change the model, and the comparison of its versions."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool

from lifelong.core.results import Comparison, LearnResult
from lifelong.data.schema import Schema
from lifelong.errors import ConfigError, DataError
from lifelong.learner import Learner
from lifelong.serve.parsing import BoundedRoute
from lifelong.serve.schemas import (
    DiffRequest,
    ForgetRequest,
    LearnRequest,
    RenameRequest,
    RollbackRequest,
    SplitRequest,
    create_json_response,
)
from lifelong.serve.served_model import ServedModel
from lifelong.serve.writer import ModelWriter, Operation
from lifelong.storage.manifest import VersionInfo


def _require_schema(learner: Learner) -> Schema:
    """Return the model's schema. Inferring one from a request could interpret its cells as file paths."""
    if not (encoder := learner.get_model().encoder):
        raise ConfigError("The model has no input columns yet. Learn its first rows with the command line or Python.")
    return encoder.schema


def create_editing_router(served: ServedModel, check_path: Path | None, max_drop: float) -> APIRouter:
    """Create the routes. With `check_path`, an update by `/learn` must pass the gate on that file."""
    router, writer = APIRouter(route_class=BoundedRoute), ModelWriter(served)

    async def apply_edit(operation: Operation) -> Response:
        def edit_and_describe(learner: Learner, amend: bool) -> VersionInfo:
            operation(learner, amend)
            return learner.get_history()[-1]

        return create_json_response(await writer.apply_update(edit_and_describe))

    @router.post("/learn", name="learn", response_model=LearnResult)
    async def learn_rows(body: LearnRequest) -> Response:
        """Learn the rows and save the model. Requests that follow the response are served by the new version."""

        def learn(learner: Learner, amend: bool) -> LearnResult:
            gate: dict[str, Any] = {"check": check_path, "max_drop": max_drop, "dry_run": body.dry_run}
            options: dict[str, Any] = {"again": body.again, "add_inputs": body.add_inputs or (), **body.get_options()}
            source = body.create_source(_require_schema(learner))
            return learner.learn(source, body.labels, amend=amend, **gate, **options)

        if body.dry_run:
            result = await run_in_threadpool(lambda: learn(Learner.load(served.directory.path), False))
        else:
            result = await writer.apply_update(learn)
        return create_json_response(asdict(result))

    @router.post("/forget", name="forget", response_model=VersionInfo)
    async def forget_rows(body: ForgetRequest) -> Response:
        """Erase rows from every version or, if the request has only `labels`, those labels."""
        if body.has_inputs:
            return await apply_edit(
                lambda learner, _: learner.forget_data(
                    body.create_source(_require_schema(learner)), body.labels, **body.get_options()
                )
            )
        if (
            not (labels := [label for label in body.labels or () if not isinstance(label, list)])
            or labels != body.labels
        ):
            raise DataError('The request must have inputs to erase, or a flat list of "labels".')
        return await apply_edit(lambda learner, _: learner.forget(*labels))

    @router.post("/rename", name="rename", response_model=VersionInfo)
    async def rename_label(body: RenameRequest) -> Response:
        """Rename a label, or merge it into another."""
        return await apply_edit(lambda learner, _: learner.rename(body.old, body.new))

    @router.post("/split", name="split", response_model=VersionInfo)
    async def split_label(body: SplitRequest) -> Response:
        """Replace a label by the finer ones of these rows."""
        return await apply_edit(
            lambda learner, _: learner.split(
                body.parent, body.create_source(_require_schema(learner)), body.labels, **body.get_options()
            )
        )

    @router.post("/undo", name="undo", response_model=VersionInfo)
    async def undo_update() -> Response:
        """Revert the last update or burst of updates."""
        return await apply_edit(lambda learner, _: learner.undo())

    @router.post("/rollback", name="rollback", response_model=VersionInfo)
    async def restore_version(body: RollbackRequest) -> Response:
        """Restore a kept version, as a new version."""
        return await apply_edit(lambda learner, _: learner.rollback(body.version))

    @router.post("/diff", name="diff", response_model=Comparison)
    def compare_versions(body: DiffRequest) -> Response:
        """Compare the answers of two versions."""
        learner = Learner.load(served.directory.path)
        source, options = body.create_source(_require_schema(learner)), body.get_options()
        return create_json_response(
            learner.diff(source, body.labels, old_version=body.old_version, new_version=body.new_version, **options)
        )

    return router
