"""The interface of every method.

A method identifies a label only by its *class index*, assigned from 0 in order of arrival. If tasks have names, a label
has one class index in each task. The `ClassRegistry` maps class indices to the user's labels.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from lifelong.data.schema import ProblemType
from lifelong.encoders.embedder import Embedder
from lifelong.encoders.layout import FeatureLayout
from lifelong.errors import get_choice
from lifelong.linear.head import ClassSimilarity
from lifelong.routing.experts import MethodOutput
from lifelong.runtime.device import Runtime
from lifelong.settings import (
    Component,
    Settings,
    SettingSpec,
    SettingValue,
    collect_setting_specs,
    find_setting_owners,
    iterate_components,
    setting,
)
from lifelong.training.increment import Increment


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a method is built for. The first increment determines it."""

    layout: FeatureLayout
    problem_type: ProblemType
    network: str  # a built-in architecture, CUSTOM_NETWORK, "lora", or "" for a head on frozen features
    module: nn.Module | None  # the user's backbone
    embedder: Embedder | None  # the backbone that LoRA adapts
    embedding_size: int  # the output size of `embedder`
    seed: int
    runtime: Runtime

    @property
    def is_regression(self) -> bool:
        return self.problem_type is ProblemType.REGRESSION

    @property
    def is_generation(self) -> bool:
        return self.problem_type is ProblemType.GENERATION


class TaskUsage(Enum):
    """How a method uses task names."""

    UNUSED = auto()
    OPTIONAL = auto()  # one softmax per task if they are given, from the first increment on
    REQUIRED = auto()
    ROUTED = auto()  # every increment is a task, which a router predicts when no name is given


@dataclass(frozen=True, kw_only=True)
class MethodTags:
    """What a method supports and stores. Derive a method's tags from its base's with `replace`.

    Attributes:
        paper: A short citation.
        stored_state: What it stores, in a word or two, unless `stores_rows` is set.
        task_usage: How it uses task names.
        is_trainable: It trains weights by gradient descent.
        supports_lora: It can train LoRA adapters.
        supports_generation: It can learn to generate text.
        supports_streaming: One increment may span several unnamed tasks.
        supports_pooling: It can route several rows together that are declared to share a task.
        supports_cuda_graph: Its step launches the same kernels every time, with no transfer to or from the host.
        uses_null_space: It projects updates onto a null space.
        forgets_without_task_names: It is known to forget nearly everything without them.
        stores_rows: It stores encoded training rows.
    """

    paper: str = ""
    stored_state: str = "weights"
    task_usage: TaskUsage = TaskUsage.UNUSED
    is_trainable: bool = True
    supports_lora: bool = False
    supports_generation: bool = False
    supports_streaming: bool = True
    supports_pooling: bool = False
    supports_cuda_graph: bool = False
    uses_null_space: bool = False
    forgets_without_task_names: bool = False
    stores_rows: bool = False

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied."""
        return replace(self, **changes)


@dataclass(kw_only=True, eq=False)
class Method(Component, ABC):
    tags: ClassVar[MethodTags] = MethodTags()
    setting_defaults: ClassVar[Mapping[str, SettingValue]] = {}  # overrides those of base classes and components
    unused_settings: ClassVar[frozenset[str]] = frozenset()  # inherited, but without effect on this method

    max_tokens: int | None = setting(None, "Maximum tokens per text or generated answer", minimum=1, fixed=True)

    spec: ModelSpec = field(init=False, repr=False)

    @classmethod
    def get_setting_specs(cls) -> dict[str, SettingSpec]:
        """Return the declarations of the settings that this method uses."""
        return {
            name: replace(spec, default=cls.setting_defaults.get(name, spec.default))
            for name, spec in collect_setting_specs(cls).items()
            if name not in cls.unused_settings and (spec.required_tag is None or getattr(cls.tags, spec.required_tag))
        }

    @classmethod
    def validate_settings(cls, settings: Mapping[str, object]) -> Settings:
        """Convert `settings` to their declared types, or raise `ConfigError`."""
        specs = cls.get_setting_specs()
        return {name: get_choice("setting", name, specs).validate(name, value) for name, value in settings.items()}

    @classmethod
    def create(cls, settings: Settings) -> Self:
        """Create the method from validated `settings`."""
        settings = {**cls.setting_defaults, **settings}
        field_names = {declared.name for declared in fields(cls)}
        arguments: dict[str, Any] = {name: value for name, value in settings.items() if name in field_names}
        method = cls(**arguments)
        method.set_settings(settings)
        return method

    def get_settings(self) -> Settings:
        owners = find_setting_owners(self)
        return {name: getattr(owners[name], name) for name in self.get_setting_specs()}

    def set_settings(self, settings: Settings) -> None:
        owners = find_setting_owners(self)
        for name, value in settings.items():
            setattr(owners[name], name, value)

    def get_network_defaults(self, network: str) -> Settings:
        """Return the defaults that apply to this network only. The first dataset selects it, if the user does not."""
        return {}

    def initialize(self, spec: ModelSpec) -> None:
        """Build the empty state. Called once, before anything is learned or loaded."""
        self.spec = spec

    @abstractmethod
    def learn(self, increment: Increment) -> None: ...

    @abstractmethod
    def predict(self, x: Tensor, task_id: int | None, pool_size: int) -> MethodOutput:
        """Predict encoded rows (rows, ...).

        `task_id` is 0 if the model has no task names, and None if a method with `TaskUsage.ROUTED` must predict it.
        Each `pool_size` consecutive rows share a task; it is 1 unless the method `supports_pooling`.
        """

    def forget(self, class_index: int) -> None:
        for component in iterate_components(self):
            component.forget(class_index)

    def finalize(self) -> None:
        for component in iterate_components(self):
            component.finalize()

    def get_summary(self) -> dict[str, Any]:
        return {key: value for component in iterate_components(self) for key, value in component.get_summary().items()}

    def merge_classes(self, source_index: int, target_index: int) -> bool:
        """Merge one class into another and return True, or return False to have their probabilities added instead."""
        return False

    def compute_class_similarity(self) -> ClassSimilarity | None:
        """Return which classes the method is likely to confuse, if its state shows that."""
        return None

    def get_group_increments(self) -> list[list[int]]:
        """Return, for each group of experts, the index of the increment that each expert was trained on."""
        return []
