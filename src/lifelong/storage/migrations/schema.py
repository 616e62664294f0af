"""Format 1 to 2: the schema."""

from lifelong.storage.migrations.nodes import Node, rename_keys


def migrate_v1_schema(schema: Node) -> Node:
    problem_type = {"label": "classification", "target": "regression", "answer": "generation"}[schema["role"]]
    formats = {name: {"decimal_mark": mark, "date_format": date} for name, (mark, date) in schema["habits"].items()}
    schema = rename_keys(schema, role=None, habits=None, task="task_column")
    added = {"id_column": None, "weight_column": None, "label_separator": None}
    return schema | {"problem_type": problem_type, "column_formats": formats} | added
