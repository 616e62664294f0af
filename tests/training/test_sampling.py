"""Batch schedules and reservoir sampling."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from lifelong.methods.replay.buffer import ReplayBuffer
from lifelong.training.sampling import BatchSchedule


def test_reservoir_with_uneven_chunks_is_uniform():
    torch.manual_seed(0)
    samples = []
    for _ in range(1500):
        buffer = ReplayBuffer()
        for chunk in torch.arange(30).split([3, 1, 20, 6]):
            buffer.add_examples(5, chunk)
        assert len(buffer.columns[0].unique()) == 5
        samples.append(buffer.columns[0])
    assert chisquare(torch.cat(samples).bincount()).pvalue > 0.01


@given(st.integers(1, 200), st.integers(1, 80), st.integers(1, 3), st.integers(1, 40), st.integers(1, 6))
def test_batch_schedule_yields_each_row_once_per_epoch(
    row_count, window_size, epoch_count, batch_size, milestone_count
):
    schedule = BatchSchedule(
        row_count=row_count, window_size=window_size, epoch_count=epoch_count, batch_size=batch_size, seed=0
    )
    batches, step_count = list(schedule.iterate_batches()), schedule.step_count
    assert len(batches) == step_count
    assert torch.cat(batches).bincount().tolist() == [epoch_count] * row_count
    assert all(index in schedule.get_window(step) for step, batch in enumerate(batches) for index in batch.tolist())
    milestones = [step for step in range(step_count) if schedule.is_milestone(step, milestone_count)]
    assert (len(milestones), milestones[-1]) == (min(milestone_count, step_count), step_count - 1)
