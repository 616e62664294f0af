"""Test data that export and merging must reproduce."""

from tests.support import TOPICS, make_blobs, make_sentences


def make_long_texts():
    """Return texts with several token windows, with several sentences, with both, and with neither."""
    sentences, _ = make_sentences(*TOPICS, row_count=2, seed=2)
    first_topic, second_topic, *_ = TOPICS.values()
    greeting = "Dear sir, how are you? I hope all is fine!"
    return [
        *sentences,
        *(f"{greeting} {sentence}.\nBest wishes" for sentence in sentences),
        *(f"{first_topic} " * 5 + f"{second_topic} " * count for count in (5, 50, 1000)),
        f"{greeting} " + f"{second_topic} " * 10,
        ". ".join(sentences * 60),
    ]


def make_mixed_table(*labels, seed=0):
    """Return columns with a missing number, and with a categorical column of words, numbers and missing values."""
    a, b, row_labels = zip(*make_blobs(*labels, seed=seed), strict=True)
    words = [[f"Kind {label}", None, "3"][index % 3] for index, label in enumerate(row_labels)]
    return {"a": [None, *a[1:]], "b": b, "word": words, "label": row_labels}
