from tests.storage.pinned_keys import parse_keys

SCHEMA_KEYS = parse_keys("""
    schema.inputs.* schema.target schema.task_column schema.problem_type schema.id_column schema.weight_column
    schema.label_separator schema.column_formats.*.decimal_mark schema.column_formats.*.date_format
    schema.column_formats.*.delimiter schema.column_formats.*.unit schema.column_formats.*.has_words
""")
