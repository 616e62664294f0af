"""Generate docs/api.md from the docstrings. The source is parsed and not imported, so signatures appear as written."""

import ast
import re
import textwrap
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
PAGE_PATH = REPOSITORY / "docs" / "api.md"
HEADER = """# API reference

`python scripts/generate_api_reference.py` generates this page from the docstrings. The [guide](guide.md#python-api) has
examples."""

# For each section: the module to import from, the source file, and patterns of the names to document.
SECTIONS = {
    "Learning and prediction": [
        ("lifelong", "learner.py", "Learner"),
        ("lifelong", "export/predictor.py", "TextPredictor"),
        ("lifelong.data.options", "data/options.py", "DataOptions PredictOptions InputOptions FileOptions"),
    ],
    "Result types": [
        (
            "lifelong.core.results",
            "core/results.py",
            "LearnResult Predictions ModelInfo Comparison LabelComparison ChangedRow",
        ),
        ("lifelong.storage.manifest", "storage/manifest.py", "VersionInfo Change"),
        ("lifelong.analysis.evaluation", "analysis/evaluation.py", "ClassificationMetrics RegressionMetrics"),
        ("lifelong.analysis.multi_label", "analysis/multi_label.py", "MultiLabelMetrics"),
        ("lifelong.analysis.precision", "analysis/precision.py", "ConfidenceThreshold PrecisionPoint"),
        ("lifelong.analysis.generation", "analysis/generation.py", "GenerationMetrics"),
        ("lifelong.training.context", "training/context.py", "TrainingContext"),
    ],
    "Curation results": [
        ("lifelong.curation.annotated_rows", "curation/annotated_rows.py", "AnnotatedRows"),
        ("lifelong.curation.discovery", "curation/discovery.py", "Discovery ClusterSummary TypicalRow"),
        ("lifelong.curation.explanation", "curation/explanation.py", "Explanations Attribution"),
        ("lifelong.curation.embedding", "curation/embedding.py", "Embeddings"),
    ],
    "Errors": [("lifelong", "errors.py", "*Error")],
    "scikit-learn": [("lifelong.estimator", "estimator.py", "LifelongClassifier")],
    "Reports": [("lifelong.report", "report/__init__.py", "report_on")],
    "Export": [("lifelong.export", "export/__init__.py", "export_model")],
    "Distributed execution": [
        ("lifelong", "runtime/cluster.py", "on_ray"),
        ("lifelong", "runtime/distributed.py", "data_parallel"),
    ],
    "lifelong.analysis": [
        ("lifelong.analysis", "analysis/continual.py", "compute_* compare_*"),
        ("lifelong.analysis", "analysis/precision.py", "compute_precision_curve"),
        ("lifelong.analysis", "analysis/drift.py", "compute_drift"),
        ("lifelong.analysis.drift", "analysis/drift.py", "DriftStatistics"),
        ("lifelong.analysis", "analysis/generation.py", "compute_token_f1"),
    ],
    "Custom methods": [
        ("lifelong.methods.trained", "methods/trained.py", "Trained"),
        ("lifelong.methods.base", "methods/base.py", "MethodTags"),
        ("lifelong.settings", "settings.py", "setting component"),
        ("lifelong.storage.state", "storage/state.py", "saved checkpointed transient frozen"),
    ],
    "lifelong.contract": [("lifelong.contract", "contract.py", "check_* main")],
}


def format_docstring(docstring: str) -> Iterator[str]:
    """Yield the Markdown paragraphs of a Google-style docstring, with its sections as one list and no doctests."""
    items = []
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title in ("Args", "Attributes", "Raises"):
            prefix = "**Raises** " if title == "Raises" else ""
            entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            items += [f"- {prefix}`{name}`: {description}" for name, description in entries]
        elif title in ("Returns", "Yields"):
            items.append(f"- **{title}**: {' '.join(body.split())}")
        elif not paragraph.startswith(">>>"):
            yield paragraph
    if items:
        yield "\n".join(items)


def format_signature(name: str, function: ast.FunctionDef) -> str:
    """Format a call with its parameters and defaults. Annotations of parameters are omitted for brevity."""
    arguments = function.args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    result_type = ast.unparse(function.returns).replace("'", "") if function.returns else "None"
    if any(ast.unparse(decorator) == "property" for decorator in function.decorator_list):
        return f"`{name}: {result_type}`"
    return f"`{name}({ast.unparse(arguments)})" + ("`" if result_type == "None" else f" -> {result_type}`")


def get_documented_members(definition: ast.ClassDef) -> list[ast.FunctionDef]:
    functions = (node for node in definition.body if isinstance(node, ast.FunctionDef))
    return [function for function in functions if not function.name.startswith("_") and ast.get_docstring(function)]


def format_class(module: str, definition: ast.ClassDef, source_lines: list[str]) -> Iterator[str]:
    name, docstring = definition.name, ast.get_docstring(definition) or ""
    constructor = next((node for node in definition.body if getattr(node, "name", "") == "__init__"), None)
    members = get_documented_members(definition)
    bases = f"({', '.join(map(ast.unparse, definition.bases))})" if definition.bases else ""
    if isinstance(constructor, ast.FunctionDef):
        yield format_signature(f"{module}.{name}", constructor)
    else:
        yield f"`class {module}.{name}{bases}`"
    yield from format_docstring(docstring)
    fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    if fields and not members and "Attributes:" not in docstring:  # the fields are documented by their comments
        yield "\n".join(["```python", *(source_lines[field.lineno - 1].strip() for field in fields), "```"])
    summaries, details = [], []
    for member in members:
        signature = format_signature(member.name, member)
        paragraphs = list(format_docstring(ast.get_docstring(member) or ""))
        if len(paragraphs) == 1:
            summaries.append(f"- {signature}: {' '.join(paragraphs[0].split())}")
        else:
            details += [f"#### {name}.{member.name}", signature, *paragraphs]
    if summaries:
        yield "Members:\n\n" + "\n".join(summaries)
    yield from details


def format_definitions(module: str, filename: str, patterns: str) -> Iterator[str]:
    """Yield the Markdown paragraphs for the top-level definitions in `filename` that match `patterns`."""
    source = (REPOSITORY / "src" / "lifelong" / filename).read_text(encoding="utf-8")
    definitions = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    for pattern in patterns.split():
        matches = [definition for definition in definitions if fnmatchcase(definition.name, pattern)]
        if not matches:
            raise LookupError(f'{filename} has no definition that matches "{pattern}". Update SECTIONS.')
        for definition in matches:
            yield f"### {definition.name}"
            if isinstance(definition, ast.ClassDef):
                yield from format_class(module, definition, source.splitlines())
            else:
                yield format_signature(f"{module}.{definition.name}", definition)
                yield from format_docstring(ast.get_docstring(definition) or "")


def render_page() -> str:
    paragraphs = [HEADER]
    for title, entries in SECTIONS.items():
        paragraphs += [f"## {title}", *(paragraph for entry in entries for paragraph in format_definitions(*entry))]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
