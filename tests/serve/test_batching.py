import asyncio
import threading
from functools import partial

import pytest
import torch

from lifelong import DataError, Learner
from lifelong.core import inference
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.serve.batching import Predictor, create_jobs, run_batch
from tests.serve.conftest import CAT_ROW, DOG_ROW
from tests.support import make_sentences


def test_run_batch_invalid_job_fails_alone(model_path, monkeypatch):
    model, batch_sizes, score_rows = Learner.load(model_path).get_model(), [], inference.score_rows

    def fail_on_invalid_row(model, rows, unknown_rates):
        if (rows.numbers == 999).any():
            raise DataError("The row is invalid.")
        batch_sizes.append(len(rows))
        return score_rows(model, rows, unknown_rates)

    def create_job(row):
        source = Source.from_columns("request", {name: [cell] for name, cell in row.items()})
        return create_jobs(model, source, ColumnSelection(), unknown_rate=1 if row is DOG_ROW else 0)[0]

    monkeypatch.setattr(inference, "score_rows", fail_on_invalid_row)
    rows = [CAT_ROW, DOG_ROW, CAT_ROW, DOG_ROW, {"a": 999, "b": 1}, DOG_ROW, CAT_ROW, CAT_ROW]
    run_batch(jobs := [create_job(row) for row in rows])
    assert batch_sizes == [4, 1, 2]
    assert isinstance(jobs.pop(4).future.exception(), DataError)
    assert [job.future.result().labels[0][0] for job in jobs] == list("cdcddcc")
    assert [bool(job.future.result().unknown[0]) for job in jobs if not job.unknown_rate] == [False] * 4


@pytest.mark.parametrize(("method", "blocked_slice"), [("analytic", 1), ("finetune", 3)])
def test_predictor_answers_small_request_during_large_one(text_backbone, monkeypatch, method, blocked_slice):
    learner, (texts, labels) = Learner(method, backbone=text_backbone), make_sentences("weather", "food", row_count=800)
    learner.configure(**{"features": 32} if method == "analytic" else {"epochs": 1})
    learner.learn(texts[::40], labels[::40])
    expected, slice_sizes, is_answered, score_rows = learner.predict(texts), [], threading.Event(), inference.score_rows

    def block_large_request(model, rows, unknown_rates):
        slice_sizes.extend([len(rows)] if len(rows) > 1 else [])
        if len(rows) > 1 and len(slice_sizes) == blocked_slice:
            assert is_answered.wait(30), "The small request waited for the large one."
        return score_rows(model, rows, unknown_rates)

    async def predict(predictor, inputs):
        source = Source.from_columns("request", {"text": inputs}, "text")
        results = await predictor.run_jobs(create_jobs(learner.get_model(), source, ColumnSelection(), 0))
        is_answered.set()
        return [label for predictions in results for label in predictions.labels]

    async def predict_both(predictor):
        return await asyncio.gather(predict(predictor, texts), predict(predictor, texts[:1]))

    monkeypatch.setattr(inference, "score_rows", block_large_request)
    assert asyncio.run(predict_both(Predictor())) == [expected, expected[:1]]
    assert len(slice_sizes) > 3


def test_predictor_limits_threads_only_for_concurrent_tiny_requests(text_backbone, monkeypatch, request):
    learner, (texts, labels) = Learner(backbone=text_backbone, features=32), make_sentences("weather", "food")
    learner.learn(texts, labels)
    thread_counts, score_rows = {}, inference.score_rows

    def record_thread_count(model, rows, unknown_rates):
        thread_counts[len(rows)] = torch.get_num_threads()
        return score_rows(model, rows, unknown_rates)

    async def predict_concurrently(*row_counts):
        sources = (Source.from_columns("request", {"text": texts[:count]}, "text") for count in row_counts)
        requests = [create_jobs(learner.get_model(), source, ColumnSelection(), 0) for source in sources]
        await asyncio.gather(*map(predictor.run_jobs, requests))

    monkeypatch.setattr(inference, "score_rows", record_thread_count)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    predictor = Predictor()
    asyncio.run(predict_concurrently(10, 2))
    asyncio.run(predict_concurrently(1))
    assert thread_counts == {10: 3, 2: 1, 1: 3}
    assert torch.get_num_threads() == asyncio.run(asyncio.to_thread(torch.get_num_threads)) == 3
