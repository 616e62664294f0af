"""The entry point of data loading, which applies the user's keywords to the data."""

from lifelong.data.dates import DATE_ORDERS
from lifelong.data.header import ReadRequest
from lifelong.data.objects import add_column, add_label_sets, open_source
from lifelong.data.options import ColumnNames, DataOptions, InputOptions, Values
from lifelong.data.schema import ColumnSelection, Schema
from lifelong.data.source import Source, validate_name
from lifelong.errors import ConfigError, format_names


def _list_names(names: ColumnNames | None) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, () if names is None else names))


def _validate_keywords(options: InputOptions, options_type: type) -> None:
    if unexpected := sorted(options.keys() - options_type.__annotations__.keys()):
        valid_names = ", ".join(options_type.__annotations__)
        raise TypeError(f"Unexpected keyword argument '{unexpected[0]}'. The keywords for data are: {valid_names}.")


def _resolve_multi_label(options: DataOptions, schema: Schema | None) -> bool:
    """Return whether the rows have label sets, or raise `ConfigError` if the options contradict the model."""
    is_requested, separator = options.get("multi_label"), options.get("label_separator")
    if separator is not None and not (isinstance(separator, str) and separator):
        raise ConfigError(f'`label_separator` must be a non-empty string, got "{separator}".')
    if is_requested is None and separator is None:
        return bool(schema and schema.is_multi_label)
    is_multi_label = bool(is_requested or separator)
    if is_multi_label and (options.get("target") is not None or options.get("answer") is not None):
        raise ConfigError("`multi_label` and `label_separator` apply to labels, and not to `target` or `answer`.")
    if schema and schema.is_multi_label != is_multi_label:
        keyword = "label_separator" if separator else "multi_label"
        raise ConfigError(
            f"This is a {schema.problem_type} model, which `{keyword}` cannot change. Create a new model."
        )
    return is_multi_label


def open_unlabeled(data: object, options: InputOptions, schema: Schema | None = None) -> tuple[Source, ColumnSelection]:
    """Open `data` for prediction. `schema` is that of the model."""
    _validate_keywords(options, InputOptions)
    return open_labeled(data, None, DataOptions(**options), schema)


def open_labeled(
    data: object, labels: Values, options: DataOptions, schema: Schema | None = None
) -> tuple[Source, ColumnSelection]:
    """Open `data`, and add any targets that were passed separately as a column. `schema` is that of the model."""
    _validate_keywords(options, DataOptions)
    label, target, answer, task = (
        options.get("label"),
        options.get("target"),
        options.get("answer"),
        options.get("task"),
    )
    targets = {"labels": labels, "label": label, "target": target, "answer": answer}
    if len(keywords := [f"`{keyword}`" for keyword, value in targets.items() if value is not None]) > 1:
        raise ConfigError(f"Pass only one of {' and '.join(keywords)}.")
    if task is not None and options.get("task_column") is not None:
        raise ConfigError("Pass only one of `task` and `task_column`.")
    for keyword, choices in (("decimal", (".", ",")), ("date_order", DATE_ORDERS)):
        if options.get(keyword) not in (None, *choices):
            raise ConfigError(f'`{keyword}` must be one of {format_names(choices)}, got "{options.get(keyword)}".')
    is_multi_label = _resolve_multi_label(options, schema)
    inputs, categories = _list_names(options.get("inputs")), _list_names(options.get("categories"))
    selected_names = [name for name in (label, target, answer, *inputs, *categories) if isinstance(name, str)]
    model_names = [name for name in (*schema.inputs, schema.target) if not name.isdecimal()] if schema else []
    source = open_source(data, ReadRequest(options, model_names, selected_names))
    if target is not None and not isinstance(target, str):
        source, target = add_column(source, "target", target), "target"
    if answer is not None and not isinstance(answer, str):
        source, answer = add_column(source, "answer", answer), "answer"
    if labels is not None:
        default_name = "labels" if is_multi_label else "label"
        add_labels = add_label_sets if is_multi_label else add_column
        source = add_labels(source, schema.target if schema else default_name, labels)
    return source, ColumnSelection(
        label=label,
        target=target,
        answer=answer,
        inputs=inputs,
        categories=categories,
        task_column=options.get("task_column"),
        task=None if task is None else validate_name(str(task), "task"),
        id_column=options.get("id_column"),
        weight=options.get("weight"),
        decimal_mark=options.get("decimal"),
        date_order=options.get("date_order"),
        is_multi_label=is_multi_label,
        label_separator=options.get("label_separator"),
    )
