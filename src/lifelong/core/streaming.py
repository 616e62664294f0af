"""The buffer of a stream, whose batches are validated one at a time and learned together."""

from dataclasses import dataclass, field

from lifelong.core.datasets import ValidatedDataset
from lifelong.core.learning import require_streaming
from lifelong.core.model import Model
from lifelong.data.inference import infer_schema
from lifelong.data.objects import concatenate_sources
from lifelong.data.rows import Label
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source, count_rows
from lifelong.errors import DataError, format_names


@dataclass
class PendingBatches:
    """The batches that have been validated, and have not been learned yet."""

    sources: list[Source] = field(default_factory=list)
    labels: dict[str, Label] = field(default_factory=dict)
    selection: ColumnSelection = field(default_factory=ColumnSelection)
    row_count: int = 0

    def add_batch(self, model: Model, source: Source, selection: ColumnSelection) -> None:
        """Validate and copy the rows of `source`. If this raises, the buffer is unchanged."""
        batch = concatenate_sources([source])
        if self.sources and batch.columns != self.sources[0].columns:
            raise DataError(
                f"Every batch must have the columns {format_names(self.sources[0].columns)}, "
                f"got {format_names(batch.columns)}."
            )
        schema = model.encoder.schema if model.encoder else infer_schema([*self.sources, batch][0], selection)
        require_streaming(model)
        if selection.is_multi_label:
            model.require_multi_label_support()
        self.labels |= ValidatedDataset.scan(model, batch, schema, selection).statistics.labels
        self.sources.append(batch)
        self.selection = selection
        self.row_count += sum(map(count_rows, batch.iter_chunks()))
