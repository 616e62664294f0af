"""The commands of docs/lifecycle.md run in order, and print what the page shows."""

import re
import shlex
from pathlib import Path

from tests.support import write_csv

PAGE_PATH = Path(__file__).parents[2] / "docs" / "lifecycle.md"
OPENINGS = ["", "hello, ", "please help: ", "urgent: ", "hi team, ", "sorry, ", "question: "]
TICKETS = {
    "card": ["my card is lost", "someone stole my card", "my card was declined", "block my card", "I need a new card"],
    "refund": ["where is my refund", "I want my money back", "refund this order", "return my money", "no refund yet"],
    "address": ["change my address", "I have moved house", "my street is wrong", "update my postcode", "new address"],
}


def make_tickets(label, opening_indices):
    return [(OPENINGS[index] + text, label) for index in opening_indices for text in TICKETS[label]]


def write_files(directory):
    cards, refunds = make_tickets("card", range(4)), make_tickets("refund", range(4))
    january = [(text, "refund") for text, _ in cards[:2]] + cards[2:] + refunds
    files = {
        "january": january,
        "february": january + make_tickets("address", range(4)),
        "fixes": cards[:2],
        "mislabeled": [(text, "refund") for text, _ in cards],
        "march": make_tickets("refund", [4, 5])[:6],
        "test": [row for label in TICKETS for row in make_tickets(label, [6])],
        "customer": [cards[0], refunds[0], make_tickets("refund", [4])[0]],
    }
    for name, rows in files.items():
        write_csv(directory / f"{name}.csv", rows, ("text", "label"))


def normalize_output(text):
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d|─+", "", text).split()


def test_lifecycle_page_commands_print_documented_output(cli, tmp_path):
    write_files(tmp_path)
    transcript = "".join(re.findall(r"```console\n(.*?)```", PAGE_PATH.read_text(encoding="utf-8"), re.DOTALL))
    steps = re.findall(r"^\$ lifelong (.*)\n(?:\$ echo \$\?\n(\d)\n)?((?:[^$\n].*\n|\n)*)", transcript, re.MULTILINE)
    assert len(steps) == transcript.count("$ lifelong") > 10
    for index, (command, exit_code, expected) in enumerate(steps):
        settings = [] if index else ["--set", "features=512"]  # faster than the default
        result = cli(*shlex.split(command), *settings, exit_code=int(exit_code or 0))
        assert normalize_output(result.stdout) == normalize_output(expected), command
