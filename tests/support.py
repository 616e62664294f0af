"""Data generators, file helpers and result types that several test modules use."""

import csv
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

TOPICS = {
    "weather": "rain sun cloud storm wind snow",
    "food": "bread soup apple rice cheese salad",
    "sport": "goal team match race score ball",
}
COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


@dataclass
class DataSplit:
    """The training and test rows of a classification dataset."""

    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray

    def get_train(self, *labels):
        mask = np.isin(self.y, labels)
        return self.x[mask], self.y[mask]

    def get_test(self, *labels):
        mask = np.isin(self.test_y, labels)
        return self.test_x[mask], self.test_y[mask]

    def compute_accuracy(self, learner, *labels, **options):
        return learner.evaluate(*self.get_test(*labels), **options)["accuracy"]


@dataclass
class CommandResult:
    """The exit code and captured output of a CLI command."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        """`stdout` parsed as CSV."""
        return list(csv.DictReader(self.stdout.splitlines()))


def make_sentences(*topics, row_count=20, seed=0):
    """Return (texts, labels), with `row_count` random word sequences for each key of `TOPICS` in `topics`."""
    rng = np.random.default_rng(seed)
    labels = [topic for topic in topics for _ in range(row_count)]
    return [" ".join(rng.choice(TOPICS[label].split(), rng.integers(3, 9))) for label in labels], labels


def make_blobs(*labels, row_count=25, seed=0):
    """Return `row_count` rows (a, b, label) per label, from a Gaussian centered by the label's first character."""
    rng = np.random.default_rng(seed)
    centers = {label: np.random.default_rng(ord(str(label)[0])).uniform(-50, 50, 2) for label in labels}
    return [
        (*(centers[label] + rng.normal(size=2)).round(3).tolist(), label) for label in labels for _ in range(row_count)
    ]


def write_csv(path, rows, header=("a", "b", "label")):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path


def write_images(directory, *colors, row_count=6):
    """Write one subdirectory of `row_count` noisy PNG images for each key of `COLORS` in `colors`."""
    rng = np.random.default_rng(0)
    for color in colors:
        (directory / color).mkdir(parents=True)
        for index in range(row_count):
            pixels = np.add(COLORS[color], rng.integers(-25, 25, (20 + index, 24, 3)))
            Image.fromarray(pixels.astype(np.uint8)).save(directory / color / f"{index}.png")
    return directory


def read_directory(directory):
    """Map the name of each file in a model directory, except the lock file, to its bytes."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def build_kill_prelude(key, value):
    """Return a `fork_cli` prelude that sends SIGKILL after saving a checkpoint with `state[key] == value`."""
    return f"""
import os, signal
from lifelong.storage.checkpoint import CheckpointFile
save = CheckpointFile.save
def save_and_kill(self, state):
    save(self, state)
    if state[{key!r}] == {value!r}:
        os.kill(os.getpid(), signal.SIGKILL)
CheckpointFile.save = save_and_kill
"""


def spawn_cli(*arguments, prelude="", **options):
    """Start a command in a subprocess, which first runs the Python code `prelude`. `options` go to `Popen`."""
    code = f"{prelude}\nfrom lifelong.cli import main\nmain()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def build_tiny_language_model(model_type, directory):
    """Save a randomly initialized model with the vocabulary of `TOPICS`. Only "llama" has a chat template."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[UNK]", "<pad>", "<end>", "<user>", "<bot>", "\n", *" ".join(TOPICS.values()).split()]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    splitters = [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    tokenizer.add_special_tokens(words[:5])
    turns = "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }} {{ m.content }} <end> {% endfor %}"
    template = turns + "{{ '<bot>' if add_generation_prompt }}" if model_type == "llama" else None
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    ).save_pretrained(directory)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(words),
        max_position_embeddings=40,
        bos_token_id=None,
        eos_token_id=2,
        initializer_range=0.15,
        **sizes,
    )
    torch.manual_seed(0)
    auto_class = transformers.AutoModel if model_type == "roberta" else transformers.AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(directory)
    return directory
