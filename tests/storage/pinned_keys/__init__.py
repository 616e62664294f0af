"""The key paths of the current model format, by the part of the state that they belong to.

In a key path, "[]" stands for any list index, and "*" for any key that depends on the network or the data.
"""


def parse_keys(text, prefix=""):
    return {prefix + key for key in text.split()}
