"""After any sequence of edits, every kept version has the sums of a model that learned its surviving rows once."""

import itertools
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from lifelong import DataError, Learner
from tests.core.support import FEATURE_COUNT, assert_has_rows, make_table

LABELS = st.sampled_from("abcde")


@dataclass
class ExpectedClass:
    origins: set
    rows: set = field(default_factory=set)
    aliases: set = field(default_factory=set)


@dataclass
class ExpectedVersion:
    classes: dict = field(default_factory=dict)  # by label
    forgotten_groups: list = field(default_factory=list)  # the rows of each forgotten label

    @property
    def labels_by_row(self):
        return {row_id: label for label, entry in self.classes.items() for row_id in sorted(entry.rows)}

    def remove_rows(self, row_ids):
        for rows in [*(entry.rows for entry in self.classes.values()), *self.forgotten_groups]:
            rows -= set(row_ids)
        self.forgotten_groups = [rows for rows in self.forgotten_groups if len(rows) > 1]

    def remove_empty_classes(self):
        self.classes = {label: entry for label, entry in self.classes.items() if entry.rows}

    def rename_labels(self, new_labels):
        classes, self.classes = self.classes, {}
        for label, entry in classes.items():
            merged = self.classes.setdefault(new_labels.get(label, label), ExpectedClass(set()))
            merged.origins |= entry.origins
            merged.rows |= entry.rows
            merged.aliases |= entry.aliases | ({label} & new_labels.keys())
        for entry in self.classes.values():
            entry.aliases -= set(new_labels.values())


class EditSequence(RuleBasedStateMachine):
    """Applies random edits to a learner, and tracks the rows that each of its versions should have."""

    def __init__(self, model_directory):
        super().__init__()
        self.learner, self.model_directory = Learner(features=FEATURE_COUNT), model_directory
        self.versions, self.row_count, self.origins = {0: ExpectedVersion()}, 0, itertools.count()
        self.rollback_versions = set()

    @property
    def current(self):
        return self.versions[max(self.versions)]

    def record_version(self, expected):
        self.versions[self.learner.info()["version"]] = expected
        self.versions = {info["version"]: self.versions[info["version"]] for info in self.learner.get_history()}

    def create_rows(self, labels):
        self.row_count += len(labels)
        return dict(zip(range(self.row_count - len(labels), self.row_count), labels, strict=True))

    def add_rows(self, labels_by_row):
        """Return the current version with these rows added or moved."""
        expected = deepcopy(self.current)
        current_labels = {alias: label for label, entry in expected.classes.items() for alias in entry.aliases}
        expected.remove_rows(labels_by_row)
        for row_id, label in labels_by_row.items():
            label = label if label in expected.classes else current_labels.get(label, label)
            expected.classes.setdefault(label, ExpectedClass({next(self.origins)})).rows.add(row_id)
        expected.remove_empty_classes()
        return expected

    def draw_rows(self, data):
        return data.draw(st.sets(st.integers(0, self.row_count - 1), min_size=1, max_size=8))

    def learn_rows(self, labels_by_row):
        old, expected = self.current.labels_by_row, self.add_rows(labels_by_row)
        result, new = self.learner.learn(make_table(labels_by_row)), expected.labels_by_row
        assert result.rows == len(new) - len(old)
        assert result.corrected == sum(new[row_id] != label for row_id, label in old.items())
        assert result.skipped == len(labels_by_row) - result.rows - result.corrected
        self.record_version(expected)

    @initialize()
    def learn_first_rows(self):
        self.learn_rows(self.create_rows("aaabbbccc"))

    @rule(labels=st.lists(LABELS, min_size=1, max_size=6))
    def learn_new_rows(self, labels):
        self.learn_rows(self.create_rows(labels))

    @precondition(lambda self: self.current.classes)
    @rule(labels=st.lists(LABELS, max_size=3))
    def learn_cumulative_export(self, labels):
        self.learn_rows(self.current.labels_by_row | self.create_rows(labels))

    @rule(data=st.data())
    def correct_rows(self, data):
        self.learn_rows({row_id: data.draw(LABELS) for row_id in self.draw_rows(data)})

    @rule(data=st.data(), has_labels=st.booleans())
    def erase_rows(self, data, has_labels):
        row_ids, before = self.draw_rows(data), deepcopy(self.versions)
        table = make_table({row_id: self.current.labels_by_row.get(row_id, "a") for row_id in row_ids})
        table = table if has_labels else {"a": table["a"], "b": table["b"]}
        for version in self.versions.values():
            version.remove_rows(row_ids)
            version.remove_empty_classes()
        if self.versions != before:
            self.learner.forget_data(table)
            self.record_version(deepcopy(self.current))
        elif self.current.classes:
            with pytest.raises(DataError, match="never learned"):
                self.learner.forget_data(table)

    @precondition(lambda self: self.current.classes)
    @rule(data=st.data())
    def forget_label(self, data):
        label = data.draw(st.sampled_from(list(self.current.classes)))
        self.learner.forget(label)
        selected = self.current.classes[label]
        kept = {origin for entry in self.current.classes.values() if entry is not selected for origin in entry.origins}
        for version in self.versions.values():
            for name, entry in list(version.classes.items()):
                is_selected = entry.origins & selected.origins or name in selected.aliases | {label}
                if is_selected and not entry.origins & kept:
                    version.forgotten_groups.append(version.classes.pop(name).rows)
            version.remove_rows([])
        self.record_version(deepcopy(self.current))

    @precondition(lambda self: self.current.classes)
    @rule(data=st.data(), new_label=LABELS)
    def rename_label(self, data, new_label):
        old_label, expected = data.draw(st.sampled_from(list(self.current.classes))), deepcopy(self.current)
        self.learner.rename(old_label, new_label)
        expected.rename_labels({old_label: new_label})
        self.record_version(expected)

    @precondition(lambda self: self.current.classes)
    @rule(labels=st.lists(LABELS, min_size=1, max_size=4))
    def merge_model(self, labels):
        other, labels_by_row = Learner(features_from=self.learner), self.create_rows(labels)
        other.learn(make_table(labels_by_row))
        self.learner.merge(other)
        self.record_version(self.add_rows(labels_by_row))

    @precondition(lambda self: self.learner.info()["can_undo"])
    @rule()
    def undo_update(self):
        number = self.learner.get_history()[-1]["undo_version"]
        expected, new_labels = deepcopy(self.versions[number]), {}
        self.learner.undo()
        for label, entry in expected.classes.items() if number + 1 not in self.rollback_versions else ():
            for current_label, successor in self.current.classes.items():
                if entry.origins & successor.origins:
                    entry.aliases = set(successor.aliases)
                    new_labels |= {label: current_label} if label != current_label else {}
        expected.rename_labels(new_labels)
        self.record_version(expected)

    @rule(data=st.data())
    def roll_back(self, data):
        number = data.draw(st.sampled_from(sorted(self.versions, reverse=True)))
        self.learner.rollback(number)
        self.record_version(deepcopy(self.versions[number]))
        self.rollback_versions.add(max(self.versions))

    @rule()
    def reload_model(self):
        self.learner.save(self.model_directory)
        self.learner = Learner.load(self.model_directory)

    def teardown(self):
        for number, expected in self.versions.items():
            learner = deepcopy(self.learner)
            learner.rollback(number)
            assert sorted(learner.classes_) == sorted(expected.classes)
            if expected.classes:
                assert_has_rows(learner, expected.labels_by_row, expected.forgotten_groups)


@pytest.mark.usefixtures("untuned_penalties")
def test_any_edit_sequence_equals_joint_training_on_remaining_rows(tmp_path_factory):
    run_state_machine_as_test(
        lambda: EditSequence(tmp_path_factory.mktemp("edits") / "model"),
        settings=settings(max_examples=20, stateful_step_count=14),
    )
