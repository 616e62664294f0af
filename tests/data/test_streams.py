"""Decoding gives the text that was written, or an error that names the remedy."""

import pytest

from lifelong import ConfigError, DataError
from tests.data.support import parse_rows, write_text


def write_row(directory, text, encoding, preceding_row_count=0):
    return write_text(directory, "text,label\n" + "plain,a\n" * preceding_row_count + f"{text},b\n", encoding=encoding)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("我的银行卡丢了，请帮我挂失", "gbk"),
        ("カードをなくしました", "shift_jis"),
        ("я потерял свою карту", "cp1251"),
        ("Ztratil jsem kartu. Můžete mi prosím pomoci? Děkuji", "cp1250"),
        ("léger", "utf-8"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_encoding_evident_on_late_row_is_detected(tmp_path, text, encoding):
    assert parse_rows(write_row(tmp_path, text, encoding, 25_000)).texts[-1] == text


@pytest.mark.parametrize(("text", "encoding"), [("zgubiłem", "cp1250"), ("café", "cp1252"), ("España", "cp1252")])
def test_encoding_ambiguous_raises_error_that_suggests_it(tmp_path, text, encoding):
    path = write_row(tmp_path, text, encoding)
    with pytest.raises(DataError, match=f'`encoding="{encoding}"` for "{text}"'):
        parse_rows(path)
    assert parse_rows(path, encoding=encoding).texts == [text]


@pytest.mark.parametrize("row_count", [1, 30_000])
def test_encoding_utf8_with_stray_byte_raises_error_naming_line(tmp_path, row_count):
    (tmp_path / "a.csv").write_bytes(("text,label\n" + "léger,a\n" * row_count).encode() + b"it\x92s,b\n")
    with pytest.raises(DataError, match=f"line {row_count + 2} is not valid utf-8"):
        parse_rows(tmp_path / "a.csv")


@pytest.mark.parametrize("padding_length", range(4))
def test_encoding_split_multibyte_character_selects_utf8(tmp_path, padding_length):
    assert parse_rows(write_row(tmp_path, "a" * padding_length + "退款" * 40_000, "utf-8")).texts[0].endswith("退款")


@pytest.mark.parametrize("encoding", ["ansi!", "base64", "undefined"])
def test_encoding_unknown_name_raises_config_error(tmp_path, encoding):
    with pytest.raises(ConfigError, match="`encoding` must name a text encoding"):
        parse_rows(write_row(tmp_path, "a", "utf-8"), encoding=encoding)
