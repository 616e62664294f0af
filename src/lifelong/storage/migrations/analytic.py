"""Format 1 to 2: the ridge head, and the default method."""

from lifelong.storage.migrations.nodes import Node, rename_keys


def migrate_v1_ridge_head(evidence: Node) -> Node:
    solution = evidence["head"] and evidence["head"] | {
        "centroids": None,
        "calibration": None,
        "tuning": None,
        "term_weights": None,
    }
    return {
        "moments": rename_keys(evidence["moments"], strips="gram_blocks"),
        "target_sums": evidence["targets"],
        "records": {"columns": {}},
        "solution": solution and rename_keys(solution, classes="class_indices", power="exponent", shares="score_cdf"),
    }


def migrate_v1_analytic_settings(node: Node) -> Node:
    return node | {"settings": node["settings"] | {"fast": False, "half_life": None, "class_weight": "none"}}


def migrate_v1_analytic_method(state: Node) -> Node:
    return {"head": migrate_v1_ridge_head(state["evidence"])}
