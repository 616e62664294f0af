"""LRFR (arXiv 2312.08740), and two ablations of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn

from lifelong.errors import ConfigError
from lifelong.linear.head import ClassSimilarity
from lifelong.methods.base import ModelSpec, TaskUsage
from lifelong.methods.projection.base import ProjectionMethod
from lifelong.methods.routing import Routing
from lifelong.networks.head import HEAD_KEYS, Snapshot
from lifelong.networks.inference import run_inference
from lifelong.networks.network import Network
from lifelong.nullspace.bases import compute_channel_block_basis
from lifelong.nullspace.channels import ChannelGroup, find_channel_groups
from lifelong.nullspace.layers import Norm, get_layer, to_matrix, write_matrix
from lifelong.nullspace.projection import compute_inactive_update
from lifelong.nullspace.subnetwork import Subnetwork
from lifelong.routing.experts import Expert, MethodOutput, create_expert, remove_class
from lifelong.routing.retrieval import predict_by_evidence
from lifelong.settings import Settings, component, setting
from lifelong.storage.state import checkpointed, saved, transient
from lifelong.training.augmentation import rotate_images
from lifelong.training.batch import Batch

_MIN_COMPACT_INFERENCE_ROWS = 64  # for fewer images, building a subnetwork costs more than it saves
_CNN_DEFAULTS: Settings = {
    "optimiser": "muon",
    "rate": 0.006,
    "head_rate": 0.02,
    "norm_rate": 0.02,
    "weight_decay": 0.2,
    "batch_size": 128,
    "recorded_rows": 1500,
}
_CNN_SUBNETWORK_DEFAULTS: Settings = {"width": 192, "keep": 0.25}  # so that later tasks still find unused neurons


def select_top_channels(scores: list[Tensor], fraction: float) -> list[Tensor]:
    """Return the sorted indices that one global threshold keeps in each layer, and at least `fraction / 2` of it.

    A layer of 64 or more channels keeps a multiple of 16, because kernels are much slower on other sizes.
    """
    all_scores = torch.cat(scores)
    is_kept = torch.zeros(len(all_scores), dtype=torch.bool)
    is_kept[all_scores.topk(math.ceil(fraction * len(all_scores))).indices] = True
    indices = []
    for layer_scores, layer_mask in zip(scores, is_kept.split(list(map(len, scores))), strict=True):
        count = max(int(layer_mask.sum()), math.ceil(fraction * len(layer_scores) / 2))
        if len(layer_scores) >= 64:
            count = min(len(layer_scores), 16 * max(1, round(count / 16)))
        indices.append(layer_scores.topk(count).indices.sort().values)
    return indices


@dataclass(kw_only=True, eq=False)
class LRFR(ProjectionMethod):
    """Train each task on a subset of the neurons, which keeps the rank of old inputs low and the null space large.

    It departs from the paper in its null-space rule, in pruning the operands of a residual sum together, and in routing
    among the subnetworks when no task is named.
    """

    tags = ProjectionMethod.tags.replace(paper="arXiv 2312.08740", task_usage=TaskUsage.ROUTED, supports_pooling=True)
    requires_batch_norm = trains_norm_parameters = updates_norm_statistics = True

    keep: float = setting(0.5, "Fraction of the neurons that each task uses", minimum=0.01, maximum=1)
    sparsity: float = setting(1e-4, "μ, the weight of Σ|γ| during neuron selection")
    selection: float = setting(0.1, "Epochs of the selection stage, as a fraction of the main stage's")
    compact: bool = setting(True, "Train a physically smaller network instead of a masked one")
    free_unused: bool = setting(True, "Do not project the updates of neurons that no earlier task uses")
    routing: Routing = component(Routing)

    experts: list[Expert] = saved(list)  # each task's normalization state and head
    initial_norm_state: Snapshot = saved(dict)  # every new task starts from it
    unprojected_updates: dict[str, Tensor] = checkpointed(dict)  # the sum of this task's updates, by layer
    channel_groups: list[ChannelGroup] = field(default_factory=list, init=False, repr=False)
    _subnetwork: Subnetwork | None = transient()
    _task_classes: Tensor = transient()

    @property
    def rotation_count(self) -> int:
        return self.routing.count_rotations(self.spec)

    def get_network_defaults(self, network: str) -> Settings:
        if network != "cnn":
            return super().get_network_defaults(network)
        return _CNN_DEFAULTS | _CNN_SUBNETWORK_DEFAULTS if "keep" in self.get_setting_specs() else _CNN_DEFAULTS

    def initialize(self, spec: ModelSpec) -> None:
        super().initialize(spec)
        self.routing.initialize(self)
        self.channel_groups = find_channel_groups(self.network.body, self.create_example_input(), self.released)
        if not self.channel_groups and self.keep < 1:
            raise ConfigError("LRFR selects neurons by their batch normalization scales, but `backbone` has none.")
        self.initial_norm_state = self._get_norm_state()

    def _get_norm_state(self) -> Snapshot:
        names = {f"body.{name}" for name, module in self.network.body.named_modules() if isinstance(module, Norm)}
        return {key: tensor for key, tensor in self.take_snapshot().items() if key.rpartition(".")[0] in names}

    def _build_subnetwork(self, snapshot: Snapshot | None = None) -> Subnetwork:
        groups = [group for group in self.channel_groups if group.is_removable and self.compact]
        return Subnetwork(self.network, groups, snapshot)

    def get_stages(self) -> list[Callable[[], None]]:
        return [self.before_task, self.select_neurons, self.train, self.after_task]

    def before_task(self) -> None:
        super().before_task()
        task_id = self.increment.task_id
        source = self.experts[-1]["weights"] if self.released and self.experts else self.initial_norm_state
        if task_id < len(self.experts):
            source = self.experts[task_id]["weights"]
        self.network.load_state_dict(self.take_snapshot() | {key: source[key] for key in self.initial_norm_state})

    def select_neurons(self) -> None:
        """Train all neurons under the projection with an L1 penalty on γ, then zero γ and β of the weakest."""
        if self.increment.task_id < len(self.experts) or self.keep == 1:
            return
        group_norms = [group.get_norms(self.network.body) for group in self.channel_groups]

        def compute_penalized_loss(batch: Batch) -> Tensor:
            loss = self.loss(batch)
            return (
                loss + self.sparsity * torch.cat([norm.weight for norms in group_norms for norm in norms]).abs().sum()
            )

        self.trainer.fit(self.network, self, compute_penalized_loss, self.selection)
        scores = [torch.stack([norm.weight.detach().abs().cpu() for norm in norms]).mean(0) for norms in group_norms]
        for norms, indices in zip(group_norms, select_top_channels(scores, self.keep), strict=True):
            mask = torch.zeros(len(norms[0].weight)).index_fill(0, indices, 1).to(self.device)
            for norm in norms:
                norm.weight.data *= mask
                norm.bias.data *= mask

    def train(self) -> None:
        self._subnetwork = subnetwork = self._build_subnetwork()
        self.trainer.fit(subnetwork.network, self)
        subnetwork.write_back()
        # The projection also changes the columns of inactive inputs. Only other tasks read those, so it is deferred.
        layer_bases, unused_outputs = self.get_bases(), self._find_unused_outputs(subnetwork.output_channels)
        for name, update in self.unprojected_updates.items():
            layer, basis = self.projector.layers[name], layer_bases[name].to(self.device)
            columns = self.projector.get_columns(name, subnetwork.input_channels).to(self.device)
            if name in unused_outputs:
                update = update.masked_fill(unused_outputs[name], 0)
            with torch.no_grad():
                matrix = to_matrix(layer.weight, layer.bias).clone()
                outputs = subnetwork.output_channels.get(name, slice(None))
                matrix[outputs] += compute_inactive_update(update, basis, columns)
                write_matrix(matrix, layer.weight, layer.bias)

    def _find_unused_outputs(self, output_channels: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return, by layer, a mask (outputs, 1) of the neurons that are inactive in every learned task."""
        masks = {}
        for group in self.channel_groups:
            if self.free_unused and self.experts and group.is_removable:
                scales = [expert["weights"][f"body.{name}.weight"] for expert in self.experts for name in group.norms]
                is_unused = (torch.stack(scales) == 0).all(0)
                for name in group.producers:
                    masks[name] = is_unused[output_channels.get(name, slice(None)), None].to(self.device)
        return masks

    def get_input_channels(self) -> Mapping[str, Tensor]:
        return self._subnetwork.input_channels if self._subnetwork else {}

    def get_bases(self) -> Mapping[str, Tensor]:
        projector = self.projector
        if not (self.released and projector.smallest and projector.bases and self._subnetwork):
            return projector.bases
        block_bases = {}
        for group in self.channel_groups:
            channels = group.get_active_mask(self.network.body).nonzero()[:, 0]
            for name in group.consumers:
                weight, covariance = projector.layers[name].weight, projector.covariances[name]
                columns = torch.arange(weight[0].numel()).view(-1, weight.shape[1]).T[channels]
                block_bases[name] = compute_channel_block_basis(covariance, columns, projector.smallest)
        return projector.bases | block_bases

    def get_update_scale(self, module: nn.Module) -> float:
        if self.released and self._subnetwork and not isinstance(module, Norm):
            return 1.0  # the released program applies `projected_rate` only during selection
        return super().get_update_scale(module)

    def before_steps(self) -> None:
        super().before_steps()
        network = cast(Network, self.context.network)
        self._task_classes = (self.class_task_ids == self.increment.task_id).nonzero()[:, 0].to(self.device)
        for group in self.channel_groups:
            self._freeze_inactive_channels(network, group)
        output_channels = self._subnetwork.output_channels if self._subnetwork else {}
        for name, is_unused in self._find_unused_outputs(output_channels).items():
            self.projected_optimizer.unprotected_rows[get_layer(network.body, name)] = is_unused
        for name in self.projector.bases.keys() & self.get_input_channels():
            layer = get_layer(network.body, name)
            zeros = torch.zeros_like(to_matrix(layer.weight, layer.bias))
            self.unprojected_updates[name] = self.unprojected_updates.get(name, zeros).to(self.device)
            self.projected_optimizer.update_sums[layer] = self.unprojected_updates[name]

    def _freeze_inactive_channels(self, network: Network, group: ChannelGroup) -> None:
        """Disable the updates of the inactive channels that remain in `network`."""
        scales, is_inactive = self.projected_optimizer.update_scales, ~group.get_active_mask(network.body)
        for name in group.norms + group.producers if group.is_removable else group.norms:
            for parameter in scales.keys() & network.body.get_submodule(name).parameters():
                scales[parameter][is_inactive] = 0
        if group.is_removable:
            for name in group.consumers:
                scales[get_layer(network.body, name).weight][:, is_inactive] = 0
            if group.is_output:
                scales[network.head.weight][..., is_inactive] = 0

    def loss(self, batch: Batch) -> Tensor:
        return self.objective.compute_expert_loss(
            self.context.network, batch, self._task_classes, self.routing.get_loss_options(self.spec)
        )

    def after_task(self) -> None:
        self._subnetwork = self._build_subnetwork()
        self.record_inputs(self._subnetwork.network)
        task_id, snapshot, data = self.increment.task_id, self.take_snapshot(), self.increment.data
        weights = self._get_norm_state() | {key: snapshot[key] for key in HEAD_KEYS}
        expert = create_expert(weights, self._task_classes.cpu(), data.y, self.increment.index, range(len(data.y)))
        self.experts[task_id : task_id + 1] = [expert]
        self.routing.router.add_rows(task_id, data.x, data.y, expert)

    def run_network(self, x: Tensor, snapshot: Snapshot | None = None) -> tuple[Tensor, Tensor]:
        is_compute_bound = self.device.type == "cpu" and x.ndim > 2 and len(x) >= _MIN_COMPACT_INFERENCE_ROWS
        if not snapshot or self.keep == 1 or not is_compute_bound:
            return super().run_network(x, snapshot)
        subnetwork = self._build_subnetwork(snapshot)
        outputs, features = run_inference(subnetwork.network, x, {})
        return outputs, subnetwork.expand_features(features)

    def predict(self, x: Tensor, task_id: int | None, pool_size: int) -> MethodOutput:
        class_count, routing = len(self.class_task_ids), self.routing
        if task_id is None:
            groups = [[expert] if len(expert["class_indices"]) else [] for expert in self.experts]
            return predict_by_evidence(
                groups, self.run_expert, x, class_count, routing.router, routing.breadth, pool_size
            )
        expert = self.experts[task_id]
        logits = [
            self.run_network(rotate_images(x, rotation) if rotation else x, expert["weights"])[0][:, rotation]
            for rotation in range(self.rotation_count)
        ]
        probabilities = torch.stack(logits).mean(0).softmax(1)
        values = torch.zeros(len(x), class_count).index_copy_(1, expert["class_indices"], probabilities)
        return MethodOutput(values, group_indices=torch.full((len(x),), task_id))

    def forget(self, class_index: int) -> None:
        super().forget(class_index)
        self.experts = [remove_class(expert, class_index) for expert in self.experts]

    def compute_class_similarity(self) -> ClassSimilarity | None:
        return self.routing.router.compute_class_similarity()

    def get_group_increments(self) -> list[list[int]]:
        return [[expert["increment_index"]] for expert in self.experts]


@dataclass(kw_only=True, eq=False)
class OwnNorms(LRFR):
    """An ablation of LRFR with all neurons active, which is NSCL with separate normalization for each task."""

    tags = LRFR.tags.replace(paper="")
    setting_defaults = {"keep": 1.0}
    unused_settings = frozenset({"keep", "sparsity", "selection", "compact", "free_unused"})


@dataclass(kw_only=True, eq=False)
class Frozen(OwnNorms):
    """An ablation of LRFR that trains only the normalization layers and the head after the first task."""

    tags = OwnNorms.tags.replace(stored_state="weights")
    unused_settings = OwnNorms.unused_settings.union(
        {"leak", "smallest", "batch_means", "recorded_rows", "unit_projector", "thin", "projected_rate", "released"}
    )

    def get_update_scale(self, module: nn.Module) -> float:
        return super().get_update_scale(module) if isinstance(module, Norm) or not self.projector.ranks else 0.0

    def record_inputs(self, network: Network) -> None:
        self.projector.ranks.append({})
