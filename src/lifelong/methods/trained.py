"""The base class of methods that train a network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lifelong.encoders.lora import LoRABackbone, LoRAConfig
from lifelong.linear.head import ClassSimilarity
from lifelong.methods.base import Method, MethodTags, ModelSpec, TaskUsage
from lifelong.methods.networks import build_network
from lifelong.methods.protocols import Adapter, ExportModule
from lifelong.networks.architectures import CUSTOM_NETWORK
from lifelong.networks.head import Snapshot, zero_class_weights
from lifelong.networks.inference import run_inference, scale_pixels
from lifelong.networks.network import Network
from lifelong.routing.experts import Expert, MethodOutput
from lifelong.runtime.device import seed_generators
from lifelong.settings import Settings, component, setting
from lifelong.storage.state import frozen, saved, transient
from lifelong.training.augmentation import AUGMENTATIONS
from lifelong.training.batch import Batch
from lifelong.training.context import TrainingContext
from lifelong.training.increment import Increment
from lifelong.training.objectives import OBJECTIVES, Objective
from lifelong.training.optimizer import OPTIMIZERS, LearningRate
from lifelong.training.parameters import FlatParameters
from lifelong.training.schedules import SCHEDULES
from lifelong.training.trainer import Trainer, TrainerConfig

_LORA_DEFAULTS: Settings = {
    "rate": 1e-3,
    "batch_size": 16,
    "minima": 2,
    "burn_in": 0.7,
    "reservoir_rows": 96,
    "voters": 2,
}

SGD_DEFAULTS: Settings = {"optimiser": "sgd", "weight_decay": 0.0}
"""For methods that project the gradient: Adam's per-entry scaling would undo the projection."""


@dataclass(kw_only=True, eq=False)
class Trained(Method):
    """Fine-tuning with hooks. A subclass overrides the hooks that distinguish it.

    For each increment the trainer calls `before_task`, `train` and `after_task`. Training calls `before_steps`, then
    for each step `prepare_batch`, `backward` (which calls `loss` and `adjust_gradient`), `update` and `after_step`.
    """

    tags = MethodTags(task_usage=TaskUsage.OPTIONAL, supports_lora=True, forgets_without_task_names=True)
    requires_batch_norm: ClassVar[bool] = False  # whether the built-in MLPs get batch normalization

    epochs: int | None = setting(
        None, "Epochs: 10 (LoRA: 2), raised to reach 300 (40) steps, at most tenfold; generation: 60 steps", minimum=1
    )
    batch_size: int = setting(64, "Rows per step", minimum=1)
    optimiser: str = setting("adamw", "Optimizer", choices=OPTIMIZERS)
    rate: float = setting(3e-3, "Peak learning rate")
    schedule: str = setting("one-cycle", "Learning rate schedule within an increment", choices=SCHEDULES)
    momentum: float = setting(0.9, "SGD's momentum, or Adam's first beta", maximum=0.999)
    weight_decay: float = setting(0.01, "Weight decay: decoupled for AdamW, added to the gradient for SGD")
    dropout: float = setting(0.0, "Dropout probability on the input of the head", maximum=0.95)
    augment: str = setting(
        "shift", "mirror adds flips to shift, crop pads with black, strong also recolors", choices=AUGMENTATIONS
    )
    width: int | None = setting(
        None, "Hidden units, or channels of the first layer", minimum=1, maximum=8192, fixed=True
    )
    precision: str = setting("auto", "auto uses bfloat16 where it is faster", choices=("auto", "float32"), fixed=True)
    window: int = setting(
        128, "Consecutive rows of a stream trained together", minimum=1, requires="supports_streaming"
    )
    cycles: int = setting(4, "Cycles per epoch of the cyclic schedule", minimum=1)
    cuda_graph: bool = setting(True, "On a GPU, replay the step from a CUDA graph", requires="supports_cuda_graph")
    lora: LoRAConfig = component(LoRAConfig)

    network: Network = saved()
    class_task_ids: Tensor = saved(lambda: torch.zeros(0, dtype=torch.int64))  # (classes,); -1 for a forgotten class
    trainer: Trainer = transient()  # None outside `learn`

    def get_network_defaults(self, network: str) -> Settings:
        return _LORA_DEFAULTS if network == "lora" else {}

    def initialize(self, spec: ModelSpec) -> None:
        super().initialize(spec)
        with seed_generators(spec.seed, self.device):
            self.network = self.build_network()

    def build_network(self) -> Network:
        """Build a randomly initialized network on the device."""
        return build_network(
            self.spec,
            self.lora,
            width=self.width,
            batch_norm=self.requires_batch_norm,
            rotation_count=self.rotation_count,
            use_float32=self.precision == "float32",
        )

    @property
    def rotation_count(self) -> int:
        """The number of image rotations that have separate head outputs: 1 or 4."""
        return 1

    @property
    def device(self) -> torch.device:
        return self.spec.runtime.device

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.spec.problem_type]

    @property
    def increment(self) -> Increment:
        """The increment that is being learned."""
        return self.trainer.increment

    @property
    def context(self) -> TrainingContext:
        """The training context, available from `before_steps` to the end of `after_task`."""
        return self.trainer.context

    @property
    def weights(self) -> FlatParameters:
        """The trainable parameters, available from `before_steps` to the end of `after_task`."""
        return self.context.weights

    def learn(self, increment: Increment) -> None:
        data = self.get_training_data(increment)
        self.network.dropout = self.dropout
        self.trainer = Trainer(self._create_config(increment, data), increment, data)
        try:
            self.trainer.run_stages(self.get_stages())
        finally:
            self.reset_training_state()

    def _create_config(self, increment: Increment, data: Batch) -> TrainerConfig:
        row_count = len(data.y)
        window_size = self.window if increment.is_stream else row_count
        default_epochs, min_step_count = (2, 40) if self.spec.embedder else (10, 300)
        max_epochs = 10 * default_epochs
        if self.spec.is_generation:  # reproducing an answer takes more updates than predicting a label
            min_step_count, max_epochs = 60, 50
        min_epochs = 0 if window_size < row_count else min_step_count * self.batch_size // row_count
        has_static_step = "tags" in vars(type(self)) and self.tags.supports_cuda_graph
        return TrainerConfig(
            device=self.device,
            seed=self.spec.seed,
            epoch_count=self.epochs or min(max_epochs, max(default_epochs, min_epochs)),
            batch_size=self.batch_size,
            window_size=window_size,
            optimizer=self.optimiser,
            learning_rate=self.rate,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            schedule=self.schedule,
            cycles_per_epoch=self.cycles,
            # A subclass that does not declare its tags, or a user's module, may have data-dependent control flow.
            use_cuda_graph=has_static_step and self.cuda_graph and self.spec.network != CUSTOM_NETWORK,
            split_batch=self.lora_backbone.split_batches if self.spec.embedder else None,
        )

    # Hooks for an increment.

    def get_training_data(self, increment: Increment) -> Batch:
        """Return the rows to train on."""
        return increment.data

    def get_stages(self) -> list[Callable[[], None]]:
        """Return the stages in order. State that stages share must be `saved` or `checkpointed`."""
        return [self.before_task, self.train, self.after_task]

    def before_task(self) -> None:
        """Add head outputs for the new classes. An override must call this."""
        self.class_task_ids = torch.tensor(self.increment.class_task_ids)
        self.network.head.resize(len(self.class_task_ids))

    def train(self) -> None:
        """Run the main training stage."""
        self.trainer.fit(self.network, self)

    def after_task(self) -> None:
        """Update the saved state after training."""

    # Hooks for a step.

    def before_steps(self) -> None:
        """Derive the `transient` state that the steps need. A resumed stage calls it again."""

    def prepare_batch(self, batch: Batch) -> Batch:
        """Return the augmented batch, with pixels scaled."""
        x = AUGMENTATIONS[self.augment](batch.x) if self.spec.layout.is_pixels else batch.x
        return Batch(scale_pixels(x), batch.y)

    def backward(self, batch: Batch) -> Tensor:
        """Compute `self.weights.gradient`, and return the loss."""
        loss = self.trainer.compute_gradient(self.loss, batch)
        self.adjust_gradient(self.weights.gradient)
        return loss

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean loss on `batch`."""
        return self.objective.compute_loss(self.network, batch, self.context.class_task_ids)

    def adjust_gradient(self, gradient: Tensor) -> None:
        """Modify the flat gradient in place, before the optimizer step."""

    def update(self, rate: LearningRate) -> None:
        """Apply the optimizer step to `self.weights.values`."""
        self.context.optimizer.step(self.weights.values, self.weights.gradient, rate)

    def after_step(self) -> None:
        """Run after each optimizer step, whose index is `self.context.step`."""

    def compute_output_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the objective's mean loss on head outputs (rows, classes)."""
        return self.objective.compute_output_loss(outputs, y, self.context.class_task_ids)

    # Inference.

    def take_snapshot(self) -> Snapshot:
        return frozen(self.network.state_dict())

    def run_network(self, x: Tensor, snapshot: Snapshot | None = None) -> tuple[Tensor, Tensor]:
        """Return outputs (rows, rotations, classes) and features on the CPU, from the network or a snapshot of it."""
        return run_inference(self.network, x, snapshot or {})

    def run_expert(self, expert: Expert, x: Tensor) -> Tensor:
        return self.objective.transform_expert_outputs(*self.run_network(x, expert["weights"]))

    def predict_values(self, x: Tensor, task_id: int | None, snapshot: Snapshot | None = None) -> Tensor:
        """Return one network's probabilities (rows, classes), which are zero outside the task, or scaled targets."""
        is_task_class = self.class_task_ids == (task_id or 0)
        return self.objective.predict_values(lambda: self.run_network(x, snapshot)[0][:, 0], len(x), is_task_class)

    def predict(self, x: Tensor, task_id: int | None, pool_size: int) -> MethodOutput:
        return MethodOutput(self.predict_values(x, task_id))

    def build_export_module(self) -> ExportModule | None:
        if type(self).predict is not Trained.predict:  # a subclass with its own prediction needs its own module
            return None
        is_active = self.class_task_ids >= 0

        def predict(x: Tensor) -> MethodOutput:
            return MethodOutput(self.objective.predict_values(lambda: self.network(x)[:, 0], x.shape[0], is_active))

        return ExportModule(predict, self.network)

    @property
    def lora_backbone(self) -> LoRABackbone:
        assert isinstance(self.network.body, LoRABackbone)
        return self.network.body

    def select_adapters(self, class_indices: list[int]) -> dict[int, Adapter]:
        all_classes, weights = torch.arange(len(self.class_task_ids)), self.take_snapshot()
        return {
            task_id: Adapter(weights, torch.where(self.class_task_ids == task_id, all_classes, -1).tolist())
            for task_id in self.class_task_ids[class_indices].unique().tolist()
        }

    @contextmanager
    def use_adapter(self, weights: Snapshot) -> Iterator[nn.Module]:
        original_weights = self.take_snapshot()
        try:
            self.network.load_state_dict(weights)
            yield self.lora_backbone.eval().model
        finally:
            self.network.load_state_dict(original_weights)

    def forget(self, class_index: int) -> None:
        super().forget(class_index)
        self.class_task_ids = self.class_task_ids.index_fill(0, torch.tensor(class_index), -1)
        self.network.load_state_dict(zero_class_weights(self.take_snapshot(), class_index))

    def compute_class_similarity(self) -> ClassSimilarity | None:
        """Return the cosine similarities of the head's weight vectors."""
        vectors = normalize(self.take_snapshot()["head.weight"][0].float())
        return ClassSimilarity(torch.arange(len(vectors)), vectors, vectors)

    def get_summary(self) -> dict[str, Any]:
        weight_count = sum(weight.numel() for weight in self.network.parameters() if weight.requires_grad)
        return {"weights": weight_count} | super().get_summary()
