"""The choice of a text backbone by language."""

import pytest

from lifelong.encoders.language import select_text_backbone
from lifelong.encoders.text import TextEmbedder
from lifelong.runtime.device import Runtime


@pytest.mark.parametrize(
    ("text", "is_english"),
    [
        ("My contactless payment was declined at the supermarket", True),
        ("👍 12.50", True),
        ("我的银行卡丢了", False),
        ("ฉันทำบัตรหาย", False),
        ("Kartu saya hilang kemarin, tolong segera diblokir", False),
        ("Ich habe meine Karte verloren und möchte sie sperren", False),
    ],
)
def test_select_text_backbone_is_multilingual_unless_texts_are_english(text, is_english):
    expected = TextEmbedder.default_backbone if is_english else TextEmbedder.multilingual_backbone
    assert select_text_backbone([text], Runtime.resolve()) == expected
