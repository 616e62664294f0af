"""The method's settings, and its three phases: explore, encode and retrieve."""

from dataclasses import dataclass
from itertools import chain
from typing import cast

import torch
from torch import Tensor
from torch.func import functional_call

from lifelong.encoders.causal_lm import CausalLMBackbone
from lifelong.errors import ConfigError, TrainingDivergedError
from lifelong.linear.head import ClassSimilarity
from lifelong.methods.base import MethodTags, ModelSpec
from lifelong.methods.driftnet.criteria import CRITERIA
from lifelong.methods.driftnet.grouping import assign_rows_to_groups
from lifelong.methods.driftnet.knowledge import KnowledgeBase
from lifelong.methods.driftnet.scoring import SCORERS, MinimumScorer
from lifelong.methods.protocols import Adapter, ExportModule
from lifelong.methods.routing import Routing
from lifelong.methods.trained import Trained
from lifelong.networks.head import HEAD_KEYS
from lifelong.routing import retrieval, uncertainty
from lifelong.routing.experts import Expert, ExpertGroup, MethodOutput, create_expert, rank_experts, select_ensemble
from lifelong.routing.prompts import route_learned_prompts
from lifelong.routing.routers import RidgeRouter
from lifelong.routing.uncertainty import UNCERTAINTY_MEASURES
from lifelong.settings import Settings, component, setting
from lifelong.storage.state import checkpointed, transient
from lifelong.training.batch import Batch
from lifelong.training.sampling import sample_uniform_indices

_MIN_WARM_START_ACCURACY = 0.7  # on the new rows, for training to start from a stored minimum
_RELATED_SKILL_THRESHOLD = 0.25  # both the in-distribution score of a prompt, and the fraction of such prompts
_MAX_PENDING_MINIMA = 32  # bounds the memory that a stream uses before its minima are encoded
_MIN_RESERVOIR_ROWS_PER_WINDOW = 8  # so that a short task is represented
_CNN_DEFAULTS: Settings = {"optimiser": "muon", "rate": 0.012, "weight_decay": 0.2, "batch_size": 128}


@dataclass(kw_only=True, eq=False)
class DriftNet(Trained):
    """Store snapshots (minima) of a network trained with noise, cluster them by task, and route each row to a group.

    It departs from the paper in its criterion (correctness), its router (evidence, per example), and in never storing
    the reservoir. The settings criterion and router select the paper's.
    """

    tags = MethodTags(
        paper="Du et al.",
        stored_state="minima, sums",
        supports_lora=True,
        supports_generation=True,
        supports_pooling=True,
        supports_cuda_graph=True,
    )

    input_noise: float = setting(0.0, "Standard deviation of the noise added to the inputs")
    gradient_noise: float = setting(0.0, "Standard deviation of the noise added to every gradient entry")
    relative_noise: float = setting(0.0, "Gradient noise as a fraction of each layer's root-mean-square gradient")
    minima: int = setting(5, "Minima per increment; a stream gives one per window", minimum=1)
    burn_in: float = setting(0.5, "Fraction of the steps before the first minimum", maximum=0.99)
    criterion: str = setting("correctness", "Per-row score in a performance vector", choices=CRITERIA)
    reservoir_rows: int = setting(500, "Rows on which minima are scored; they are never saved", minimum=1)
    router: str = setting("evidence", "Rule that selects a row's group", choices=("evidence", *UNCERTAINTY_MEASURES))
    voters: int | None = setting(None, "Ensemble size per group: 3 for pixels, otherwise all minima", minimum=1)
    routing: Routing = component(Routing)
    knowledge_base: KnowledgeBase = component(KnowledgeBase)

    pending_minima: list[Expert] = checkpointed(list)  # not yet in the knowledge base
    _window_classes: dict[range, Tensor] = transient(dict)

    def get_network_defaults(self, network: str) -> Settings:
        return _CNN_DEFAULTS if network == "cnn" else super().get_network_defaults(network)

    def initialize(self, spec: ModelSpec) -> None:
        super().initialize(spec)
        self.routing.initialize(self)

    @property
    def rotation_count(self) -> int:
        return self.routing.count_rotations(self.spec)

    @property
    def expert_groups(self) -> list[ExpertGroup]:
        return self.knowledge_base.groups

    @property
    def _language_model(self) -> CausalLMBackbone:
        return cast(CausalLMBackbone, self.lora_backbone.embedder)

    # Explore.

    def before_task(self) -> None:
        """Start from the best stored minimum if the task has returned, and otherwise from the current weights."""
        if self.spec.is_generation:  # an adapter for an unrelated skill would only have to be unlearned
            self.network.load_state_dict(self.build_network().state_dict())
        super().before_task()
        first_rows = self.increment.data.select(slice(self.window if self.increment.is_stream else None))
        sample = first_rows.select(sample_uniform_indices(len(first_rows.y), self.reservoir_rows))
        candidates = [
            minimum for _, minimum in self.knowledge_base.select_references(self._find_related_classes(sample))
        ]
        if not candidates:
            return
        _, accuracies = self._create_scorer(sample).score(candidates)
        if accuracies.max() >= _MIN_WARM_START_ACCURACY:
            best, current = candidates[int(accuracies.argmax())], self.take_snapshot()
            head = {key: current[key].index_copy(1, best["class_indices"], best["weights"][key]) for key in HEAD_KEYS}
            self.network.load_state_dict(best["weights"] | head)

    def _find_related_classes(self, sample: Batch) -> Tensor:
        """Return the classes whose groups `sample` may belong to.

        In generation every increment has its own class, so the router decides. Token losses alone would join unrelated
        skills, because much of what any adapter learns is the style of an answer.
        """
        class_indices = self.objective.get_class_indices(sample.y)
        if not (self.spec.is_generation and any(self.expert_groups)):
            return class_indices
        class_count = len(self.class_task_ids)
        output = retrieval.select_skill_by_evidence(self.expert_groups, sample.x, class_count, self.routing.router)
        assert output.in_distribution_scores is not None
        fractions = output.values[output.in_distribution_scores > _RELATED_SKILL_THRESHOLD].sum(0) / len(sample.y)
        return torch.cat([class_indices, (fractions > _RELATED_SKILL_THRESHOLD).nonzero()[:, 0]])

    def _create_scorer(self, sample: Batch) -> MinimumScorer:
        return SCORERS[self.spec.problem_type](self, sample, CRITERIA[self.criterion])

    def before_steps(self) -> None:
        class_indices = self.objective.get_class_indices(self.increment.data.y)
        self._window_classes = {
            window: class_indices[window.start : window.stop].unique().to(self.device)
            for window in self.context.schedule.windows
        }

    def loss(self, batch: Batch) -> Tensor:
        if self.input_noise and batch.x.is_floating_point():
            batch = Batch(batch.x + self.input_noise * torch.randn_like(batch.x), batch.y)
        class_indices = self._window_classes[self.context.schedule.get_window(self.context.step)]
        return self.objective.compute_expert_loss(
            self.network, batch, class_indices, self.routing.get_loss_options(self.spec)
        )

    def adjust_gradient(self, gradient: Tensor) -> None:
        if self.relative_noise:
            gradient.addcmul_(
                torch.randn_like(gradient), self.weights.compute_gradient_rms(), value=self.relative_noise
            )
        if self.gradient_noise:
            gradient.add_(torch.randn_like(gradient), alpha=self.gradient_noise)

    def after_step(self) -> None:
        schedule, step = self.context.schedule, self.context.step
        if self.increment.is_stream:
            is_due = bool(schedule.get_completed_window(step))
        elif self.schedule == "cyclic":  # at the end of each cycle, where the learning rate is lowest
            is_cycle_end = schedule.is_milestone(step, self.cycles * schedule.epoch_count)
            is_due = is_cycle_end and step + 1 > self.burn_in * schedule.step_count
        else:
            is_due = schedule.is_milestone(step, self.minima, self.burn_in)
        if is_due:
            window = schedule.get_window(step)
            class_indices = self._window_classes[window].cpu()
            row_classes = self.objective.get_class_indices(self.increment.data.y[window.start : window.stop])
            self.pending_minima.append(
                create_expert(self.take_snapshot(), class_indices, row_classes, self.increment.index, window)
            )
            if self.increment.is_stream and len(self.pending_minima) >= _MAX_PENDING_MINIMA:
                self._encode_pending_minima()

    # Encode.

    def after_task(self) -> None:
        if self.pending_minima:
            self._encode_pending_minima()
        is_skill_lost = self.spec.is_generation and self.increment.index not in chain(*self.get_group_increments())
        if is_skill_lost or not self.routing.router.group_class_pairs:
            raise TrainingDivergedError(
                "No minimum was correct on any row, so nothing was learned. Check `rate` and the noise settings."
            )

    def _encode_pending_minima(self) -> None:
        """Add the pending minima to the knowledge base, and their training rows to the router."""
        minima, self.pending_minima = self.pending_minima, []
        start, stop = minima[0]["row_range"][0], minima[-1]["row_range"][1]
        data = self.increment.data.select(slice(start, stop))
        windows = [torch.arange(*minimum["row_range"]) - start for minimum in minima]
        if self.spec.is_generation:
            prompt_hashes = self._language_model.hash_prompts(data.x)
            for minimum, window in zip(minima, windows, strict=True):
                minimum["prompt_hashes"] = prompt_hashes[window].unique()
        window_samples = [rows[sample_uniform_indices(len(rows), _MIN_RESERVOIR_ROWS_PER_WINDOW)] for rows in windows]
        reservoir_indices = torch.cat([sample_uniform_indices(stop - start, self.reservoir_rows), *window_samples])
        reservoir = data.select(reservoir_indices.unique())
        scorer = self._create_scorer(reservoir)
        scorer.fit_tolerance(minima, map(data.select, window_samples))
        related = torch.cat([self._find_related_classes(reservoir), *(minimum["class_indices"] for minimum in minima)])
        group_indices = self.knowledge_base.add_minima(minima, scorer, related)
        class_indices, row_groups = self.objective.get_class_indices(data.y), None
        if self.increment.is_stream:
            window_sizes = torch.tensor(list(map(len, windows)))
            row_groups = assign_rows_to_groups(
                torch.tensor(group_indices).repeat_interleave(window_sizes), class_indices
            )
        for group_index, latest_minimum in dict(zip(group_indices, minima, strict=True)).items():
            rows = slice(None) if row_groups is None else row_groups == group_index
            if group_index >= 0 and len(class_indices[rows]):
                self.routing.router.add_rows(group_index, data.x[rows], class_indices[rows], latest_minimum)

    # Retrieve.

    def select_ensembles(self) -> list[ExpertGroup]:
        """Return the minima of each group that the evidence router runs."""
        ensemble_size = self.voters or (3 if self.spec.layout.is_pixels else self.knowledge_base.cap)
        return [select_ensemble(group, ensemble_size) for group in self.expert_groups]

    def predict(self, x: Tensor, task_id: int | None, pool_size: int) -> MethodOutput:
        groups, class_count, router = self.expert_groups, len(self.class_task_ids), self.routing.router
        if self.router == "evidence":
            if self.spec.is_generation:
                output = retrieval.select_skill_by_evidence(groups, x, class_count, router)
                return route_learned_prompts(groups, self._language_model.hash_prompts(x), output)
            return retrieval.predict_by_evidence(
                self.select_ensembles(), self.run_expert, x, class_count, router, self.routing.breadth, pool_size
            )
        measure = UNCERTAINTY_MEASURES[self.router]
        if self.spec.is_generation:
            run = self._predict_first_token
            return uncertainty.select_skill_by_uncertainty(groups, run, x, class_count, measure, pool_size)
        if self.spec.is_regression and self.router != "variance":
            raise ConfigError(f'For a regression, `router` must be "evidence" or "variance", got "{self.router}".')
        return uncertainty.predict_by_uncertainty(groups, self.run_expert, x, class_count, measure, pool_size)

    def build_export_module(self) -> ExportModule | None:
        router = self.routing.router
        if self.router != "evidence" or not isinstance(router, RidgeRouter):
            return None

        def run_expert(expert: Expert, x: Tensor) -> Tensor:
            return functional_call(self.network, expert["weights"], x)[:, 0].softmax(1)

        class_count, breadth = len(self.class_task_ids), self.routing.breadth
        predict = retrieval.build_dense_retrieval(self.select_ensembles(), run_expert, class_count, router, breadth)
        return ExportModule(predict, self.network)

    @torch.no_grad()
    def _predict_first_token(self, minimum: Expert, x: Tensor) -> Tensor:
        language_model = self._language_model
        with self.use_adapter(minimum["weights"]) as model:
            return self.lora_backbone.map_batches(language_model.compute_first_token_probabilities, model, x).cpu()

    def select_adapters(self, class_indices: list[int]) -> dict[int, Adapter]:
        rankings = (rank_experts(group, torch.tensor(class_indices)) for group in self.expert_groups)
        return {
            index: Adapter(ranking[0]["weights"], ranking[0]["class_indices"].tolist())
            for index, ranking in enumerate(rankings)
            if ranking
        }

    def compute_class_similarity(self) -> ClassSimilarity | None:
        return self.routing.router.compute_class_similarity()

    def get_group_increments(self) -> list[list[int]]:
        return [[minimum["increment_index"] for minimum in group] for group in self.expert_groups]
