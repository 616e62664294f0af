from tests.storage.pinned_keys import parse_keys
from tests.storage.pinned_keys.analytic import RIDGE_HEAD

TRAINED_VARIABLE_KEY_PARENTS = (
    *("network", "autoencoder", "weights", "initial_norm_state", "classifiers[]", "autoencoders[]", "snapshots[]"),
    *("bases", "covariances", "ranks[]", "router.statistics"),
)


EXPERT = "weights.* class_indices class_counts increment_index row_range"
NETWORK = parse_keys("network.* class_task_ids")
BUFFER = parse_keys("buffer.columns buffer.seen_count")
PENALTY = parse_keys("penalty.importance penalty.anchor")
RANKS = parse_keys("inputs neurons null rank", "projector.ranks[].*.")
PROJECTOR = RANKS | parse_keys("projector.covariances.* projector.bases.*")
KNOWLEDGE_BASE = parse_keys(EXPERT, "knowledge_base.groups[][].")
TASK_EXPERTS = parse_keys(EXPERT, "experts[].") | {"initial_norm_state.*"}
RIDGE_ROUTER = parse_keys(f"group_class_pairs {RIDGE_HEAD}", "routing.router.")
GAUSSIAN_ROUTER = parse_keys(
    "group_class_pairs statistics.*.counts statistics.*.means statistics.*.scatter", "routing.router."
)
ROTATION_ROUTER = {"routing.router.group_class_pairs"} | parse_keys(
    "weights.* output_indices first_pair_index row_count statistics.counts statistics.means statistics.scatter",
    "routing.router.rotation_experts[].",
)
EMPTY_PROJECTOR = parse_keys("projector.covariances projector.bases projector.ranks")

TRAINED_STATE_KEYS = {  # by data kind and method
    ("table", "driftnet"): NETWORK | KNOWLEDGE_BASE | RIDGE_ROUTER,
    ("number", "driftnet"): NETWORK | KNOWLEDGE_BASE | GAUSSIAN_ROUTER,
    ("pixels", "driftnet"): NETWORK | KNOWLEDGE_BASE | ROTATION_ROUTER,
    ("table", "lrfr"): NETWORK | TASK_EXPERTS | PROJECTOR | RIDGE_ROUTER,
    ("pixels", "lrfr"): NETWORK | TASK_EXPERTS | PROJECTOR | ROTATION_ROUTER,
    ("table", "ownnorms"): NETWORK | TASK_EXPERTS | PROJECTOR | RIDGE_ROUTER,
    ("table", "frozen"): NETWORK | TASK_EXPERTS | EMPTY_PROJECTOR | RIDGE_ROUTER,
    ("table", "finetune"): NETWORK,
    ("table", "joint"): NETWORK | BUFFER,
    ("table", "stable"): NETWORK | {"snapshots[].*"},
    ("table", "limits"): NETWORK | {"snapshots[].*"},
    ("table", "gen"): NETWORK | parse_keys("autoencoder.* autoencoders[].* classifiers[].* expert_classes"),
    ("table", "er"): NETWORK | BUFFER,
    ("table", "derpp"): NETWORK | BUFFER,
    ("table", "gem"): NETWORK | BUFFER,
    ("table", "agem"): NETWORK | BUFFER,
    ("table", "mega"): NETWORK | BUFFER,
    ("table", "ewc"): NETWORK | PENALTY,
    ("table", "mas"): NETWORK | PENALTY,
    ("table", "si"): NETWORK | PENALTY,
    ("table", "nscl"): NETWORK | PROJECTOR | PENALTY,
    ("table", "adns"): NETWORK | PROJECTOR | PENALTY,
    ("table", "gpm"): NETWORK | RANKS | parse_keys("projector.covariances projector.bases.*"),
    ("table", "owm"): NETWORK | PROJECTOR,
}

TRAINING = """
    max_tokens epochs batch_size optimiser rate schedule momentum weight_decay dropout augment width precision cycles
    cuda_graph
"""
LORA = "rank lora_alpha lora_dropout lora_layers tokens_at_once checkpointing"
PROJECTION = "projected_rate norm_rate head_rate batch_means recorded_rows unit_projector thin released"
ROUTING = "breadth features rotations label_smoothing contrastive"

TRAINED_SETTING_KEYS = {
    "driftnet": f"""{TRAINING} {LORA} {ROUTING} window input_noise gradient_noise relative_noise minima burn_in
        criterion reservoir_rows router voters radius cap""",
    "lrfr": f"{TRAINING} {PROJECTION} {ROUTING} leak smallest keep sparsity selection compact free_unused",
    "ownnorms": f"{TRAINING} {PROJECTION} {ROUTING} leak smallest",
    "frozen": f"{TRAINING} {ROUTING} norm_rate head_rate",
    "finetune": f"{TRAINING} {LORA} window",
    "joint": f"{TRAINING} {LORA}",
    "stable": f"{TRAINING} {LORA} window minima cap",
    "limits": f"{TRAINING} {LORA}",
    "gen": TRAINING,
    "er": f"{TRAINING} {LORA} window memory_rows",
    "derpp": f"{TRAINING} {LORA} window memory_rows alpha beta",
    "gem": f"{TRAINING.replace('cuda_graph', '')} {LORA} memory_rows margin",
    "agem": f"{TRAINING} {LORA} window memory_rows",
    "mega": f"{TRAINING} {LORA} window memory_rows variant threshold",
    "ewc": f"{TRAINING} {LORA} strength importance_rows",
    "mas": f"{TRAINING} {LORA} strength importance_rows",
    "si": f"{TRAINING} {LORA} strength damping",
    "nscl": f"{TRAINING} {PROJECTION} leak smallest strength importance_rows",
    "adns": f"{TRAINING} {PROJECTION} leak smallest strength importance_rows overlap tightening distillation",
    "gpm": f"{TRAINING} {PROJECTION} leak",
    "owm": f"{TRAINING} {PROJECTION} alpha",
}
