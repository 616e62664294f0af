"""Request and response bodies. No value in a request is ever interpreted as a file path."""

import base64
import json
from typing import Annotated, Any

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, model_validator

from lifelong.data import limits
from lifelong.data.options import DataOptions
from lifelong.data.schema import Schema
from lifelong.data.source import CHUNK_SIZE, Source
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.errors import DataError, format_names

FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Scalar = str | bool | Int64 | FiniteFloat
# Validation stops at the first invalid item. Collecting every error would take hundreds of times the body's size.
Vector = Annotated[list[FiniteFloat], Field(fail_fast=True)]
LabelList = Annotated[list[Scalar], Field(fail_fast=True)]
Row = Annotated[dict[str, Scalar | Vector | LabelList | None], Field(fail_fast=True)]

_SOURCE_NAME = "the request"
MAX_CELL_COUNT = 100 * limits.MAX_COLUMN_COUNT


def _create_list_field(description: str) -> Any:
    return Field(None, min_length=1, max_length=CHUNK_SIZE, fail_fast=True, description=description)


def _decode_base64(cell: object) -> bytes | None:
    try:
        return None if cell is None else base64.b64decode(str(cell), validate=True)
    except ValueError:
        raise DataError("An image must be the content of an image file, encoded in base64.") from None


def create_json_response(content: object, status_code: int = 200) -> Response:
    """Encode `content` as ASCII. Unlike `JSONResponse`, this accepts the lone surrogates that a request may contain."""
    return Response(json.dumps(content), status_code, media_type="application/json")


class StrictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def reject_unknown_keys(cls, body: object) -> object:
        """Report only the first unknown key, where `extra="forbid"` would create an error for each."""
        for key in body if isinstance(body, dict) else ():
            if key not in cls.model_fields:
                name = key.encode(errors="replace").decode()
                raise ValueError(f"the key {format_names([name])} is not one of {format_names(cls.model_fields)}")
        return body


class InputRequest(StrictRequest):
    texts: list[str] | None = _create_list_field("The inputs of a text model.")
    images: list[str] | None = _create_list_field("The inputs of an image model: each file's content, in base64.")
    rows: list[Row] | None = _create_list_field("The inputs of any model: cells by column name, with images in base64.")
    task: str | None = Field(None, description="The task of all inputs, for methods that use one.")

    @property
    def has_inputs(self) -> bool:
        return bool(self.texts or self.images or self.rows)

    def create_source(self, schema: Schema) -> Source:
        """Convert the inputs to a table, with the image columns of `schema` decoded to bytes."""
        if sum(inputs is not None for inputs in (self.texts, self.images, self.rows)) != 1:
            raise DataError('The request must have exactly one of "texts", "images" and "rows".')
        if self.texts:
            return Source.from_columns(_SOURCE_NAME, {"text": self.texts}, "text")
        if self.images:
            return Source.from_columns(_SOURCE_NAME, {"image": list(map(_decode_base64, self.images))}, "image")
        rows = self.rows or []
        names = dict.fromkeys(name for row in rows for name in row)
        if not 0 < (cell_count := len(names) * len(rows)) <= MAX_CELL_COUNT:
            raise DataError(f'"rows" must have between 1 and {MAX_CELL_COUNT:,} cells in total, got {cell_count:,}.')
        columns: dict[str, list[object]] = {name: [row.get(name) for row in rows] for name in names}
        find_column = Source.from_columns(_SOURCE_NAME, columns).find_column
        for name in filter(None, map(find_column, schema.get_columns("image"))):
            columns[name] = list(map(_decode_base64, columns[name]))
        return Source.from_columns(_SOURCE_NAME, columns)


class PredictRequest(InputRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"texts": ["my card is lost"]}]})

    top: int = Field(1, ge=1, le=100, description="The number of most probable labels to return.")
    unknown_rate: float = Field(
        DEFAULT_UNKNOWN_RATE,
        ge=0,
        le=1,
        description="The approximate fraction of in-distribution inputs that are flagged as unknown.",
    )
    min_confidence: float | None = Field(None, ge=0, le=1, description="Withhold each label with a lower confidence.")


class LabeledRequest(InputRequest):
    labels: list[Scalar | LabelList] | None = _create_list_field(
        "Each input's label, list of labels, target or answer, unless the rows have that column."
    )
    id_column: str | None = Field(None, description="The column that identifies a row, if the model has none.")

    def get_options(self) -> DataOptions:
        return {"task": self.task, "id_column": self.id_column}


class LearnRequest(LabeledRequest):
    again: bool = Field(
        False, description="Whether to learn rows that the model already has, instead of skipping them."
    )
    add_inputs: list[str] | None = _create_list_field("Table columns to add to the inputs of the model.")
    dry_run: bool = Field(False, description="Whether to only report what would change.")


class ForgetRequest(LabeledRequest):
    """Learned rows, with or without their labels, or only the labels to forget."""


class SplitRequest(LabeledRequest):
    parent: Scalar = Field(description="The label that the labels of the inputs replace.")


class DiffRequest(LabeledRequest):
    old_version: int | None = Field(None, description="The default is the version before the last update.")
    new_version: int | None = Field(None, description="The default is the current version.")


class RenameRequest(StrictRequest):
    old: Scalar = Field(description="The current label.")
    new: Scalar = Field(description="The new label, or an existing label to merge it into.")


class RollbackRequest(StrictRequest):
    version: int = Field(description="A number that `GET /history` lists.")


class PredictResponse(BaseModel):
    predictions: list[dict[str, Scalar | LabelList | None]] = Field(
        description="The columns of `lifelong predict`, per input."
    )


class HealthResponse(BaseModel):
    status: str = Field(description='"ok", or "empty" if all rows of the model have been undone or erased.')
    version: str = Field(description="The checksum of the loaded model, which changes when it is reloaded.")


class ErrorResponse(BaseModel):
    detail: str
