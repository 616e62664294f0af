"""Format 1 to 2: the settings and the state of the methods that train a network."""

from lifelong.storage.migrations.analytic import migrate_v1_ridge_head
from lifelong.storage.migrations.nodes import Node, nest_keys, rename_keys

_V1_ROUTED = {"driftnet", "lrfr", "ownnorms", "frozen"}
_V1_PROJECTED = {"lrfr", "ownnorms", "frozen", "nscl", "adns", "gpm", "owm"}
_V1_PENALIZED = {"ewc", "mas", "si", "nscl", "adns"}
_V1_BUFFERED = {"er", "derpp", "gem", "agem", "mega", "joint"}
_V1_CAPTURABLE = (
    _V1_ROUTED | _V1_PROJECTED | _V1_PENALIZED | _V1_BUFFERED | {"finetune", "stable", "limits", "gen"}
) - {"gem"}
_V1_UNUSED_SETTINGS = [  # methods, and settings that format 1 stored for them without any effect
    (_V1_PROJECTED | {"gen"}, {"rank", "lora_alpha", "lora_dropout", "lora_layers", "tokens_at_once", "checkpointing"}),
    (_V1_PROJECTED | _V1_PENALIZED | {"gen", "gem", "joint", "limits"}, {"window"}),
    ({"si"}, {"importance_rows"}),
    ({"gpm", "owm", "frozen"}, {"smallest"}),
    ({"owm", "frozen"}, {"leak"}),
    ({"ownnorms", "frozen"}, {"keep", "sparsity", "selection", "compact"}),
    ({"frozen"}, {"batch_means", "recorded_rows", "unit_projector", "thin", "projected_rate"}),
]
_V1_METHOD_KEYS: dict[str, dict[str, str | None]] = {  # the dropped keys were used only during training
    "gen": {"experts": "classifiers", "knows": "expert_classes"},
    "limits": {"experts": "snapshots"},
    "si": {"path": None, "origin": None},
    "adns": {"teacher": None},
    "driftnet": {"knowledge": "knowledge_base", "fresh": None},
    **{name: {"untrained": "initial_norm_state", "unprojected": None} for name in ("lrfr", "ownnorms", "frozen")},
}


def migrate_v1_settings(node: Node) -> Node:
    unused = {name for methods, names in _V1_UNUSED_SETTINGS if node["method"] in methods for name in names}
    settings = {name: value for name, value in node["settings"].items() if name not in unused}
    if node["method"] in _V1_CAPTURABLE:
        settings["cuda_graph"] = True
    if node["method"] in _V1_ROUTED:
        settings |= {"label_smoothing": 0.0, "contrastive": 0.0}
    if node["method"] in _V1_PROJECTED - {"frozen"}:
        settings["released"] = False
    if node["method"] == "lrfr":
        settings["free_unused"] = False
    return node | {"settings": settings}


def _migrate_v1_router(router: Node) -> Node:
    router = rename_keys(router, cells="group_class_pairs", models="statistics")
    if "evidence" in router:
        router["head"] = migrate_v1_ridge_head(router.pop("evidence"))
    if "scouts" in router:
        keys = {
            "outputs": "output_indices",
            "first": "first_pair_index",
            "rows": "row_count",
            "gaussians": "statistics",
        }
        router["rotation_experts"] = [rename_keys(expert, **keys) for expert in router.pop("scouts")]
    return router


def _migrate_v1_experts(experts: list[Node]) -> list[Node]:
    """Format 1 has no row counts by class, so all of an expert's classes count as equally common."""
    return [
        rename_keys(expert, slots="class_indices", lesson="increment_index", rows="row_range")
        | {"class_counts": [1] * len(expert["slots"])}
        for expert in experts
    ]


def migrate_v1_trained_method(method: str, state: Node) -> Node:
    state = rename_keys(state, slot_tasks="class_task_ids", **_V1_METHOD_KEYS.get(method, {}))  # also for plug-ins
    if state.get("class_task_ids", 0) is None:  # created with features_from, and saved before its first increment
        import torch

        state["class_task_ids"] = torch.zeros(0, dtype=torch.int64)
    if method in _V1_ROUTED:
        state["routing"] = {"router": _migrate_v1_router(state.pop("evidence"))}
    if method == "driftnet":
        state["knowledge_base"] = {"groups": list(map(_migrate_v1_experts, state["knowledge_base"]["groups"]))}
    elif method in _V1_ROUTED:
        state["experts"] = _migrate_v1_experts(state["experts"])
    if method in _V1_BUFFERED:
        state["buffer"] = rename_keys(state.pop("memory"), seen="seen_count")
    if method in _V1_PROJECTED:
        state = nest_keys(state, "projector", "covariances", "bases", "ranks")
    if method in _V1_PENALIZED:
        state = nest_keys(state, "penalty", "importance", "anchor")
    return state
