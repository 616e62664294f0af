from tests.storage.pinned_keys import parse_keys

ENCODER_KEYS = parse_keys("""
    encoder.network encoder.pretrained encoder.module_digest encoder.image_size encoder.max_tokens
    encoder.embedding_size encoder.shape encoder.target_scale
    encoder.feature_version encoder.text_features encoder.has_vector_columns
    encoder.table.knots encoder.table.linear_columns encoder.table.row_count encoder.table.is_frozen
    encoder.table.added_column_count
""")
_SUMS_AND_SOLUTION = """
    head.moments.counts head.moments.sums head.moments.gram_blocks head.target_sums
    head.solution.class_indices head.solution.mean head.solution.weights head.solution.bias
    head.solution.leverage head.solution.exponent head.solution.score_cdf head.solution.centroids
    head.solution.tuning.penalty head.solution.tuning.row_count head.solution.term_weights
"""
_RECORDS = parse_keys(
    """keys class_indices predicted_indices scores multiplicities distances expected_scores row_counts
    sampling_weights group_sizes""",
    "head.records.columns.",
)
_CALIBRATION = parse_keys("link novelty_weights locations scales survival", "head.solution.calibration.")
RIDGE_HEAD = " ".join(parse_keys(_SUMS_AND_SOLUTION) | _RECORDS | _CALIBRATION)
ANALYTIC_STATE_KEYS = {("table", "analytic"): parse_keys(RIDGE_HEAD)}
ANALYTIC_SETTING_KEYS = {"analytic": "max_tokens features fast half_life class_weight"}
