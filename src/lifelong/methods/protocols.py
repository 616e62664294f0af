"""Optional capabilities. A method, built-in or plug-in, has one by defining its members."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self, runtime_checkable

from torch import Tensor, nn

from lifelong.encoders.layout import FeatureLayout
from lifelong.encoders.lora import LoRABackbone
from lifelong.networks.head import Snapshot
from lifelong.routing.experts import Expert, ExpertGroup, MethodOutput
from lifelong.training.increment import Increment


@runtime_checkable
class SupportsMerge(Protocol):
    """State that is a sum over rows, which `merge` and learning on Ray require."""

    def get_merge_signature(self) -> dict[str, object]:
        """Return the values, by name, that must be equal for the states of two methods to be added."""

    def add_state(self, other: Self, class_mapping: Tensor) -> None:
        """Add the state of `other`, whose class i is class `class_mapping[i]` here."""


@runtime_checkable
class SupportsUnlearning(Protocol):
    """Exact removal of learned rows, which `forget_data` requires."""

    def unlearn(self, increment: Increment) -> None:
        """Remove the effect of rows that were learned earlier."""

    def get_class_state(self, class_index: int) -> list[Tensor]:
        """Return what `forget` would erase of this class."""

    def restore_class(self, class_index: int, state: list[Tensor]) -> None:
        """Invert `forget` exactly, given the earlier result of `get_class_state`."""


@runtime_checkable
class SupportsNewColumns(Protocol):
    """State that can take more inputs, which adding a column to a table model requires."""

    def extend_layout(self, layout: FeatureLayout) -> None:
        """Accept rows of `layout`, whose further inputs are zero in all rows so far."""


@runtime_checkable
class SupportsHeldOut(Protocol):
    """Leave-one-out scores of learned rows, which an audit of their labels requires."""

    def create_held_out_predictor(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Return a function of learned rows: their encoded inputs, class indices, and float64 weights in the sums.

        It returns uncalibrated scores (rows, classes), each as if that one row had not been learned.
        """


class WindowScores(NamedTuple):
    top_scores: Tensor  # (rows,): the evidence for the best class
    distances: Tensor  # (rows,): the logarithm of the squared distance to that class, relative to its training rows


@runtime_checkable
class SupportsWindows(Protocol):
    """Scores that show which part of a text resembles the training texts, so that boilerplate can be skipped."""

    def score_windows(self, x: Tensor) -> WindowScores: ...


class Adapter(NamedTuple):
    weights: Snapshot
    class_indices: list[int]  # of each head output, or -1 for an output that this adapter does not use


@runtime_checkable
class SupportsGeneration(Protocol):
    """Access to LoRA adapters, which text generation and adapter export require."""

    @property
    def lora_backbone(self) -> LoRABackbone: ...

    def select_adapters(self, class_indices: list[int]) -> dict[int, Adapter]:
        """Return the best adapter for these classes in each group, or without groups in each task, by its index."""

    def use_adapter(self, weights: Snapshot) -> AbstractContextManager[nn.Module]:
        """Load the adapter for the duration of the block, which receives the adapted model."""


class ExportModule(nn.Module):
    """A method's prediction from encoded rows, without data-dependent control flow. `network` holds its parameters."""

    def __init__(self, predict: Callable[[Tensor], MethodOutput], network: nn.Module | None = None) -> None:
        super().__init__()
        self.predict, self.network = predict, network

    def forward(self, x: Tensor) -> MethodOutput:
        return self.predict(x)


@runtime_checkable
class SupportsExport(Protocol):
    """A traceable form of `predict`, which ONNX export requires."""

    def build_export_module(self) -> ExportModule | None:
        """Return the module for a finalized method without task names, or None if its configuration has none."""


@runtime_checkable
class SupportsExpertGroups(Protocol):
    """Experts that the method has clustered into tasks, which benchmarks analyze."""

    @property
    def expert_groups(self) -> list[ExpertGroup]: ...

    def run_expert(self, expert: Expert, x: Tensor) -> Tensor: ...
