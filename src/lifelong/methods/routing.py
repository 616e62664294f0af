"""The component that gives a method with experts its evidence router."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn.functional import normalize

from lifelong.encoders.embedder import OWN_EMBEDDING
from lifelong.encoders.layout import FeatureLayout
from lifelong.linear.head import RidgeHead
from lifelong.methods.base import ModelSpec
from lifelong.methods.trained import Trained
from lifelong.routing.rotations import RotationRouter
from lifelong.routing.routers import DensityRouter, RidgeRouter, Router
from lifelong.settings import Component, setting
from lifelong.storage.state import saved
from lifelong.training.objectives import ExpertLossOptions


def _build_router_embedding(method: Trained) -> tuple[Callable[[Tensor], Tensor], int]:
    """Return the function from token IDs or pixels to the frozen features that route them, and their size.

    A text's early layers keep its wording and style, which distinguish tasks better than its topic does.
    """
    spec, embedder = method.spec, method.lora_backbone.embedder
    is_text_classifier = not (spec.is_generation or spec.layout.is_pixels)
    if not is_text_classifier or embedder.backbone.feature_version == 1 or embedder.layer_count < 2:
        return embedder.embed_preprocessed, spec.embedding_size
    count = embedder.layer_count
    embedder = replace(embedder, layers=(OWN_EMBEDDING, *sorted({0, count // 3, 2 * count // 3})))
    return lambda x: normalize(embedder.embed_preprocessed(x)), sum(embedder.layer_sizes)


@dataclass(kw_only=True, eq=False)
class Routing(Component):
    breadth: int = setting(2, "Maximum number of groups that answer one row", minimum=1)
    features: int | None = setting(
        None, "Random features of the evidence router", minimum=32, maximum=16384, fixed=True
    )
    rotations: bool = setting(True, "For pixels, also train to predict the rotation of an image", fixed=True)
    label_smoothing: float = setting(
        0.0, "Probability mass that the experts' loss spreads over all classes", maximum=0.9
    )
    contrastive: float = setting(0.0, "Weight of a supervised contrastive loss on the experts' features")

    router: Router = saved()

    def count_rotations(self, spec: ModelSpec) -> int:
        """Return the number of rotations that the experts' heads distinguish."""
        return 4 if self.rotations and spec.layout.is_pixels and not (spec.is_regression or spec.embedder) else 1

    def get_loss_options(self, spec: ModelSpec) -> ExpertLossOptions:
        return ExpertLossOptions(self.count_rotations(spec) > 1, self.label_smoothing, self.contrastive)

    def initialize(self, method: Trained) -> None:
        """Create the router that suits the inputs of `method`."""
        spec = method.spec
        if self.count_rotations(spec) > 1:
            self.router = RotationRouter(
                run_network=method.run_network, is_mirror_invariant=lambda: method.augment not in ("none", "shift")
            )
        elif spec.embedder:
            embed, size = _build_router_embedding(method)
            head = RidgeHead(
                layout=FeatureLayout((size,), embedding_size=size),
                feature_count=self.features or 2048,
                seed=spec.seed,
                device=method.device,
                uses_distance_only=spec.is_generation,
            )
            self.router = RidgeRouter(initial_head=head, embed=embed, selects_group_only=not spec.is_generation)
        elif spec.is_regression or not (spec.layout.embedding_size or spec.layout.feature_columns):
            self.router = DensityRouter()
        else:
            head = RidgeHead(
                layout=spec.layout,
                feature_count=self.features,
                seed=spec.seed,
                device=method.device,
                uses_fitted_link=False,
            )
            self.router = RidgeRouter(initial_head=head)

    def forget(self, class_index: int) -> None:
        self.router.forget(class_index)

    def finalize(self) -> None:
        self.router.finalize()
