"""A structure-aware fuzzer for the loader of saved models.

Each case mutates the manifest or a state file, and then repairs the checksums, which would otherwise reject it.
Loading, listing, undoing and saving must succeed or raise `LifelongError`, in bounded memory and time.
To run or resume it:

    python -m tests.storage.fuzzing PROGRESS_FILE CPU_SECONDS
"""

import contextlib
import io
import json
import logging
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from lifelong import Learner, LifelongError
from lifelong.cli.history import print_history
from lifelong.cli.info import print_info
from lifelong.export import export_model
from lifelong.storage.archive import deserialize_tree, serialize_tree
from lifelong.storage.directory import MANIFEST_NAME
from lifelong.storage.manifest import compute_checksum, compute_digest
from tests.core.support import label_rows, train_learner
from tests.storage.saved_models import SAVED_DIRECTORY

SCALARS = [None, True, 0, -1, 1, 2, 7, 10**6, 10**12, 2**64, 0.5, -1e300, float("nan"), float("inf")]
SCALARS += ["", "x", "lora", "resnet18", "current", "regression", "image", "../a", "\ud800", "\0"]
CONTAINERS = [[], {}, [[]], [None], [0, 1], [10**9], {"": {}}, {"$tensor": ["0"]}, {"$tensor": 7}]
MEMORY_LIMIT_BYTES = 3 << 30
CASE_CPU_SECONDS = 10


def build_corpus(output_directory, patterns=("table-*", "number-*", "pixels-*", "text-*")):
    """Return the format 1 models that match `patterns`, the same in the current format, and some with a history."""
    corpus = [path / "model" for pattern in patterns for path in sorted((SAVED_DIRECTORY / "format1").glob(pattern))]
    for path in list(corpus):
        corpus.append(output_directory / path.parent.name)
        Learner.load(path).save(corpus[-1])
    learner = train_learner(label_rows(range(12)), label_rows(range(9, 20), "xw"))
    learner.rename("x", "y")
    learner.forget("z")
    learner.save(output_directory / "edited")
    export_model(learner, output_directory / "exported", inference_only=True)
    return corpus + [output_directory / name for name in ("edited", "exported")] * (1 + len(corpus) // 8)


def _mutate_tensor(tensor, rng):
    return rng.choice(
        [
            lambda: tensor.flatten()[:0],
            lambda: tensor.flatten()[1:],
            lambda: tensor[None],
            lambda: tensor.sum(),
            lambda: tensor.to(rng.choice([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])),
            lambda: torch.full(tensor.shape, rng.choice([-1, 0, 100, 2**40])).to(tensor.dtype),
            lambda: torch.full(tensor.shape, torch.nan),
        ]
    )()


def mutate_tree(tree, rng):
    """Return a copy of `tree` in which one random node is replaced, removed or duplicated."""
    if torch.is_tensor(tree) and rng.random() < 0.7:
        return _mutate_tensor(tree, rng)
    if not isinstance(tree, dict | list) or not tree or rng.random() < 0.05:
        return rng.choice([*SCALARS, *CONTAINERS])
    tree = tree.copy()
    key, action = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree))), rng.random()
    if action < 0.05:
        del tree[key]
    elif action < 0.1 and isinstance(tree, list):
        tree.append(tree[key])
    elif action < 0.1:
        tree[rng.choice([f"{key}_", *tree])] = tree[key]
    else:
        tree[key] = mutate_tree(tree[key], rng)
    return tree


def mutate_header(content, rng):
    """Return the bytes of a safetensors file with a random span of its header replaced."""
    start = rng.randrange(8 + int.from_bytes(content[:8], "little") % len(content))
    replacement = rng.choice([rng.randbytes(1), b"9", b"-", b"[", b'"', b" " * 4, b"\xff" * 8])
    return content[:start] + replacement + content[start + len(replacement) :]


def write_mutated_model(model_path, output_directory, rng):
    manifest = json.loads((model_path / MANIFEST_NAME).read_bytes())
    shutil.copytree(model_path, output_directory)
    if (action := rng.random()) < 0.25:
        manifest = mutate_tree(manifest, rng)
    else:
        keys = list(manifest["files"])  # the current version is first
        name = manifest["files"][rng.choice(keys[: rng.choice([2, len(keys)])])]
        content = (model_path / name).read_bytes()
        if action < 0.35:
            content = mutate_header(content, rng)
        else:
            tree = deserialize_tree(content)
            for _ in range(rng.choice([1, 1, 2, 4])):
                tree = mutate_tree(tree, rng)
            content = serialize_tree(tree)
        new_name = f"{name.partition('-')[0]}-{compute_digest(content)}.safetensors"
        (output_directory / new_name).write_bytes(content)
        manifest["files"] = {key: new_name if value == name else value for key, value in manifest["files"].items()}
    if isinstance(manifest, dict):
        manifest["checksum"] = compute_checksum(manifest)
    (output_directory / MANIFEST_NAME).write_text(json.dumps(manifest))


def run_case(corpus, seed, working_directory):
    """Run one reproducible case, and return whether the model loaded. An unexpected exception propagates."""
    rng, model_path, learner = random.Random(seed), working_directory / "mutated", None
    shutil.rmtree(model_path, ignore_errors=True)
    write_mutated_model(rng.choice(corpus), model_path, rng)
    with contextlib.suppress(LifelongError), contextlib.redirect_stdout(io.StringIO()):
        print_history(model_path)
        print_info(model_path)
    with contextlib.suppress(LifelongError):
        learner = Learner.load(model_path)
        learner.info()
        with contextlib.suppress(LifelongError):
            learner.undo()
        learner.info()
        learner.save(model_path)
    return learner is not None


def _raise_timeout(*_):
    raise KeyboardInterrupt(f"The case took over {CASE_CPU_SECONDS} seconds of CPU time.")


def main(progress_path, cpu_seconds):
    """Run consecutive seeds until their CPU time totals `cpu_seconds`. The file records one seed for each failure."""
    progress = {"cpu_seconds": 0, "case_count": 0, "loaded_count": 0, "failures": {}}
    progress = json.loads(progress_path.read_text()) if progress_path.exists() else progress
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGPROF, _raise_timeout)
    with TemporaryDirectory() as directory:
        corpus = build_corpus(Path(directory))
        while progress["cpu_seconds"] < cpu_seconds:
            start_time = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, CASE_CPU_SECONDS)
            try:
                progress["loaded_count"] += run_case(corpus, progress["case_count"], Path(directory))
            except BaseException as error:  # a Rust panic is not an Exception
                if isinstance(error, KeyboardInterrupt) and not error.args:
                    raise
                frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "lifelong" in frame.filename]
                location = " > ".join(f"{Path(frame.filename).stem}.{frame.name}" for frame in frames[-3:])
                failure = {"seed": progress["case_count"], "message": str(error)[:200]}
                progress["failures"].setdefault(f"{type(error).__name__} in {location}", failure)
            progress["case_count"] += 1
            progress["cpu_seconds"] += time.process_time() - start_time
            if progress["case_count"] % 100 == 0 or progress["cpu_seconds"] >= cpu_seconds:
                progress_path.write_text(json.dumps(progress, indent=1))
    return bool(progress["failures"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), float(sys.argv[2])))
