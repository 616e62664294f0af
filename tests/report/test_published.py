from lifelong.report.published import get_published_score


def test_get_published_score_requires_protocol_of_paper():
    result = {
        "benchmark": "cifar10",
        "rows": [0] * 5,
        "method": "driftnet",
        "pretrained": False,
        "protocol": "pooled",
        "pool": 16,
    }
    assert get_published_score(result) == 80.19
    for change in ({"pool": 1}, {"rows": [0] * 2}, {"pretrained": True}, {"protocol": "task-known"}):
        assert get_published_score(result | change) is None
