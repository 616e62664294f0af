"""Downloading a pretrained backbone, and verifying that the files that determine its features have not changed."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypedDict, cast

from lifelong.errors import ConfigError, ModelFormatError, ResourceError, format_names

# What transformers and sentence-transformers read besides the weights. Model cards and training logs are left out.
_CONFIG_PATTERNS = [
    "config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "router_config.json",
    "*processor_config.json",
    "generation_config.json",
    "adapter_config.json",
    "adapter_model.*",
    "*.index.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "bpe.codes",
    "*.model",
]
_WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference
_MODULE_DIRECTORY_PATTERN = "*[0-9]_*/"  # sentence-transformers names them "1_Pooling" or "query_0_Transformer"


def _read_json(path: Path) -> Any:
    """Parse the file at `path`, or return an empty dict if it does not exist."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ModelFormatError(f'The backbone file "{path}" is not valid JSON ({error}). Restore it.') from None


def _find_weight_files(directory: Path) -> list[Path]:
    return next((files for pattern in _WEIGHT_PATTERNS if (files := sorted(directory.glob(pattern)))), [])


def _iterate_module_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory` and, recursively, those of the sentence-transformers modules that it declares."""
    yield directory
    try:
        paths = [module["path"] for module in _read_json(directory / "modules.json")]
        paths += _read_json(directory / "router_config.json").get("types", [])
        paths = [Path(path) for path in paths]
    except (KeyError, TypeError, AttributeError):
        raise ModelFormatError(f'The list of modules in "{directory}" is malformed. Restore modules.json.') from None
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise ModelFormatError(f'The modules of the backbone "{directory}" must be inside it, got "{path}".')
        if path.parts:
            yield from _iterate_module_directories(directory / path)


def _list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files that determine a backbone's features."""
    paths: set[Path] = set()
    for module_directory in _iterate_module_directories(directory):
        patterns = _CONFIG_PATTERNS if module_directory == directory else [*_CONFIG_PATTERNS, "*config.json"]
        paths.update(_find_weight_files(module_directory), *map(module_directory.glob, patterns))
    visible_paths = (path for path in paths if path.is_file() and not path.name.startswith("."))
    return sorted(path.relative_to(directory).as_posix() for path in visible_paths)


def _has_weights(directory: Path) -> bool:
    """Return whether the model, or the first of its sentence-transformers modules, has a weight file."""
    return any(map(_find_weight_files, [directory, *directory.glob("*0_*/")]))


def _find_cached_snapshot(name: str, revision: str, required_files: Sequence[str]) -> Path | None:
    """Return the snapshot's directory in the hub cache, unless it is incomplete, as another program may leave it."""
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(name, file, revision=revision) for file in required_files]
    if not all(isinstance(path, str) for path in paths):
        return None
    return Path(str(paths[0])).parents[required_files[0].count("/")]


def download_snapshot(name: str, revision: str | None, patterns: list[str], item_name: str) -> Path:
    """Download the files of a hub repository that match `patterns`, falling back to a cached copy.

    `item_name` names the repository's content in the error message.
    """
    from huggingface_hub import snapshot_download

    from lifelong.encoders.download_progress import DownloadProgressBar

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=DownloadProgressBar))
    except Exception as error:  # hub, HTTP and OS errors have no narrower common base
        with suppress(OSError, ValueError):
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ResourceError(
            f'The {item_name} "{name}" is not a local directory and could not be downloaded ({reason}). '
            "Check the name and the network connection, or pass a local directory."
        ) from None


@cache
def _download_backbone(name: str, revision: str | None) -> Path:
    for weight_pattern in _WEIGHT_PATTERNS:
        patterns = [*_CONFIG_PATTERNS, weight_pattern]
        patterns += [_MODULE_DIRECTORY_PATTERN + pattern for pattern in (*patterns, "*config.json")]
        patterns.append("[1-9]_*/pytorch_model.bin")  # a small Dense layer may lack the transformer's weight format
        directory = download_snapshot(name, revision, patterns, "backbone")
        if _has_weights(directory):
            break
    return directory


@lru_cache(maxsize=256)
def _compute_file_digest(path: Path, version: tuple[int, ...]) -> bytes:
    """Return the file's SHA-256 digest. `version` is only part of the cache key."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _iterate_digests(paths: Iterable[Path]) -> Iterator[bytes]:
    for path in paths:
        status = path.stat()
        yield _compute_file_digest(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _compute_fingerprint(directory: Path, feature_version: int = 2) -> str:
    """Hash the names and contents of the backbone's files or, for `feature_version` 1, only its weights."""
    if feature_version == 1:
        return hashlib.sha256(b"".join(_iterate_digests(_find_weight_files(directory)))).hexdigest()
    files = _list_files(directory)
    digests = _iterate_digests(directory / file for file in files)
    return hashlib.sha256(json.dumps(files).encode() + b"".join(digests)).hexdigest()


class TextShortcut(NamedTuple):
    """Settings with which tokenizer.json and the last layer's states give the library's own text embeddings."""

    max_length: int
    pooling: Literal["mean", "cls"]


# The default text backbones by fingerprint. The tests check these, so creating a model imports no library to do it.
KNOWN_SHORTCUTS = {
    "dfebb88347744609992bae436592b32029c5528ba95c9271e1b7e07e497e001e": TextShortcut(256, "mean"),
    "d237f304bf7c78672230a8a21a759645bd55b056733cef185167994bd3597b80": TextShortcut(128, "mean"),
}


class PretrainedState(TypedDict):
    """The saved form of a `PretrainedBackbone`."""

    name: str
    revision: str | None
    fingerprint: str
    files: list[str]
    feature_version: Literal[1, 2]
    shortcut_length: int
    shortcut_pooling: Literal["mean", "cls"] | None


@dataclass(frozen=True)
class PretrainedBackbone:
    """A reference to one exact version of a pretrained model."""

    name: str  # a hub name, or the absolute path of a local directory
    revision: str | None  # the hub commit; None for a local directory
    fingerprint: str
    files: list[str] = field(hash=False)  # must be present when the backbone is loaded
    feature_version: Literal[1, 2] = 2  # 1 for a model that was created in format 1; see `format1`
    shortcut_length: int = 0
    shortcut_pooling: Literal["mean", "cls"] | None = None

    @classmethod
    def resolve(cls, name: str) -> Self:
        """Pin the current version of a local directory or hub repository, downloading it if necessary."""
        is_local = Path(name).is_dir()
        directory = Path(name).resolve() if is_local else _download_backbone(name, None)
        files = _list_files(directory)
        if not _has_weights(directory) or not {"config.json", "modules.json"}.intersection(files):
            raise ConfigError(
                "`backbone` must have a configuration and weights that transformers, sentence-transformers or timm "
                f'saved, got "{name}".'
            )
        name, revision = (str(directory), None) if is_local else (name, directory.name)
        fingerprint = _compute_fingerprint(directory)
        return cls(name, revision, fingerprint, files).replace_shortcut(KNOWN_SHORTCUTS.get(fingerprint))

    @property
    def shortcut(self) -> TextShortcut | None:
        return TextShortcut(self.shortcut_length, self.shortcut_pooling) if self.shortcut_pooling else None

    def replace_shortcut(self, shortcut: TextShortcut | None) -> Self:
        length, pooling = shortcut or (0, None)
        return replace(self, shortcut_length=length, shortcut_pooling=pooling)

    def state_dict(self) -> PretrainedState:
        return cast(PretrainedState, asdict(self))

    @cached_property
    def directory(self) -> Path:
        """The local directory of the backbone's files, verified against `files` and `fingerprint`."""
        name, revision, directory = self.name, self.revision, Path(self.name)
        if revision:
            required_files = ["config.json", *self.files] if self.feature_version == 1 else self.files
            directory = _find_cached_snapshot(name, revision, required_files) or _download_backbone(name, revision)
        if missing := [file for file in self.files if not (directory / file).is_file()]:
            raise ModelFormatError(f'The backbone "{name}" is missing {format_names(missing)}. Restore its files.')
        if _compute_fingerprint(directory, self.feature_version) != self.fingerprint:
            added = [file for file in _list_files(directory) if file not in self.files and self.feature_version > 1]
            raise ModelFormatError(
                f'The weights, configuration or tokenizer of the backbone "{name}" differ from those that the model '
                f"was trained with{f' (added: {format_names(added)})' if added else ''}. "
                "Restore its files, or create a new model."
            )
        return directory

    @cached_property
    def content_digest(self) -> str:
        """A digest of all files that determine the features, which `fingerprint` is not in `feature_version` 1."""
        return _compute_fingerprint(self.directory)

    def has_file(self, filename: str) -> bool:
        return (self.directory / filename).is_file()

    def read_config(self, filename: str) -> dict[str, Any]:
        """Parse one of the backbone's JSON files, or return an empty dict if it does not exist."""
        return _read_json(self.directory / filename)

    def copy_to(self, output_directory: Path, excluded_paths: Collection[Path] = ()) -> None:
        """Copy the files that determine the features, resolving the hub cache's symbolic links."""
        # Format 1 reads the pooling configuration even if no modules.json declares it.
        for file in {*_list_files(self.directory), *self.files}:
            if self.directory / file not in excluded_paths:
                (output_directory / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.directory / file, output_directory / file)

    def copy_without_model_weights(self, output_directory: Path) -> Path:
        """Call `copy_to` without the main model's weights, and return the directory of the copy that lacks them."""
        model_directory = next(filter(_find_weight_files, _iterate_module_directories(self.directory)))
        self.copy_to(output_directory, {*_find_weight_files(model_directory), *model_directory.glob("*.index.json")})
        return output_directory / model_directory.relative_to(self.directory)
