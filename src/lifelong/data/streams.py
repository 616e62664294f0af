"""Files as streams of bytes or lines: standard input, decompression and decoding."""

import codecs
import io
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import IO, Self

from lifelong import progress
from lifelong.data import limits
from lifelong.errors import ConfigError, DataError, format_names

STANDARD_INPUT = Path("-")

_COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
_SUFFIXES_BY_SIGNATURE = {
    b"\x1f\x8b": ".gz",
    b"PAR1": ".parquet",
    b"PK\x03\x04": ".xlsx",
    b"\xd0\xcf\x11\xe0": ".xls",
}
_SAMPLE_BYTE_COUNT = 1 << 16
_MIN_CONFIDENCE = 0.1  # of a detected encoding
_MIN_CONFIDENCE_RATIO = 1.5  # of a detected encoding to the next one that gives another text
_MIN_EVIDENCE_COUNT = 4  # bytes that are not ASCII text
_ASCII_BYTES = bytes(range(128))


def escape_surrogates(text: object) -> str:
    """Return `text` with escapes for any lone surrogates, which stand for undecodable bytes in a file name."""
    return str(text).encode(errors="backslashreplace").decode()


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path` that precedes any compression suffix."""
    return (path.with_suffix("") if path.suffix.lower() in (*_COMPRESSION_MODULES, ".zip") else path).suffix.lower()


@dataclass
class InputFile:
    """A file that can be read any number of times."""

    path: Path
    name: str  # used in messages
    declared_encoding: str | None = None
    temporary_directory: tempfile.TemporaryDirectory[str] | None = None  # deleted with this object

    @classmethod
    def from_stream(cls, stream: IO[bytes], name: str, encoding: str | None) -> Self:
        """Copy a stream that can be read only once to a temporary file, whose suffix is that of its content."""
        directory, signature = tempfile.TemporaryDirectory(prefix="lifelong-"), stream.read(4)
        suffix = next((suffix for start, suffix in _SUFFIXES_BY_SIGNATURE.items() if signature.startswith(start)), "")
        with (path := Path(directory.name) / f"input{suffix}").open("wb") as copy:
            copy.write(signature)
            shutil.copyfileobj(stream, copy)
        return cls(path, name, encoding, directory)

    @classmethod
    def from_path(cls, path: Path, encoding: str | None) -> Self:
        """Open a regular file, a pipe, or standard input."""
        if path == STANDARD_INPUT:
            return cls.from_stream(sys.stdin.buffer, "standard input", encoding)
        if path.is_file():
            return cls(path, escape_surrogates(path), encoding)
        with path.open("rb") as stream:
            return cls.from_stream(stream, escape_surrogates(path), encoding)

    def _find_member(self, archive: zipfile.ZipFile) -> str:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise DataError(f"{self.name} must contain exactly one file, got {format_names(names, 3)}. Extract it.")
        return names[0]

    @cached_property
    def suffix(self) -> str:
        """The suffix of the uncompressed file, or "" if it has none."""
        if self.path.suffix.lower() != ".zip":
            return get_format_suffix(self.path)
        with self.open_bytes() as stream:
            return Path(stream.name).suffix.lower()

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content."""
        compression = self.path.suffix.lower()
        if compression not in (*_COMPRESSION_MODULES, ".zip"):
            with self.path.open("rb") as stream:
                yield stream
            return
        module = import_module(_COMPRESSION_MODULES.get(compression, "zipfile"))
        errors = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)
        try:
            if module is zipfile:
                with zipfile.ZipFile(self.path) as archive, archive.open(self._find_member(archive)) as member:
                    yield member
            else:
                with module.open(self.path) as stream:
                    yield stream
        except (*errors, getattr(module, "ZstdError", OSError)) as error:
            raise DataError(f"{self.name} cannot be decompressed ({error}). Copy or download it again.") from None

    def _sample_non_ascii_lines(self) -> list[bytes]:
        """Return the first lines that are not ASCII, wherever they are in the file."""
        lines: list[bytes] = []
        with self.open_bytes() as stream:
            while sum(map(len, lines)) < _SAMPLE_BYTE_COUNT and (block := stream.read(_SAMPLE_BYTE_COUNT)):
                block += (line_end := stream.readline(limits.MAX_LINE_LENGTH))
                if not block.isascii():
                    lines += [line[:_SAMPLE_BYTE_COUNT] for line in block.splitlines() if not line.isascii()]
                if len(line_end) == limits.MAX_LINE_LENGTH:
                    break
        return lines

    @cached_property
    def encoding(self) -> str:
        """The declared encoding, or else UTF-8, or else the detected one if no other is plausible."""
        if self.declared_encoding:
            try:
                "a".encode(self.declared_encoding)
            except (LookupError, ValueError):
                raise ConfigError(
                    f'`encoding` must name a text encoding, such as "cp1252" or "gbk", got "{self.declared_encoding}".'
                ) from None
            return self.declared_encoding
        with self.open_bytes() as stream:
            sample = stream.read(_SAMPLE_BYTE_COUNT)
        is_wide = 8 * sample.count(0) > len(sample) or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if not is_wide:  # in UTF-16 and UTF-32, every ASCII character has a zero byte
            lines = self._sample_non_ascii_lines()
            if _is_mostly_utf8(lines):  # `iter_lines` reports the other lines
                return "utf-8"
            cells = (cell for line in lines for cell in re.split(rb"[\t,;]", line) if not cell.isascii())
            sample = b" ".join(dict.fromkeys(cells))  # other cells and repetitions would dilute the evidence
        return self._detect_encoding(sample)

    def _detect_encoding(self, sample: bytes) -> str:
        from chardet import detect_all

        results = detect_all(sample, ignore_threshold=True, prefer_superset=True)
        names = {
            codecs.lookup(result["encoding"]).name: result["confidence"] for result in results if result["encoding"]
        }
        guesses: dict[str, tuple[str, float]] = {}  # by decoded text, most confident first
        for name, confidence in names.items():
            if re.search("[\x80-\x9f]", text := sample.decode(name, "replace")):  # text has no C1 control codes
                continue
            best_name, best_confidence = guesses.setdefault(text, (name, confidence))
            if name.startswith("cp125") and not best_name.startswith("cp125"):  # later lines may have "€" or "’"
                guesses[text] = name, best_confidence
        if not guesses:
            raise DataError(f"{self.name} is not a text file. If it is, pass its `encoding`.")
        (encoding, confidence), *others = guesses.values()
        threshold = max([_MIN_CONFIDENCE, *(_MIN_CONFIDENCE_RATIO * other for _, other in others)])
        if confidence >= threshold and len(sample.translate(None, _ASCII_BYTES[1:])) >= _MIN_EVIDENCE_COUNT:
            if not encoding.startswith("utf"):
                progress.logger.warning(f"{self.name} is not UTF-8; reading it as {encoding}. See `encoding`.")
            return encoding
        word = next((word for word in sample.split() if not word.isascii()), sample)[:40]
        readings = {
            word.decode(name, "replace"): name for name in (*[name for name, _ in others[:1]], encoding, "cp1252")
        }
        choices = " or ".join(
            f'`encoding="{name}"` for {format_names([text])}' for text, name in reversed(readings.items())
        )
        raise DataError(
            f"{self.name} is not UTF-8, and its encoding is ambiguous. Save it as UTF-8, or pass {choices}."
        )

    @contextmanager
    def open_text(self, errors: str = "strict") -> Iterator[IO[str]]:
        """Open the decoded content, without translating line endings."""
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        try:
            with self.open_bytes() as stream, io.TextIOWrapper(stream, encoding, errors, newline="") as text_stream:
                yield text_stream
        except UnicodeError as error:
            location = f", line {self._find_undecodable_line()}" if errors == "strict" else ""
            raise DataError(
                f"{self.name}{location} is not valid {self.encoding} ({getattr(error, 'reason', error)}). "
                "Correct it, or pass the file's `encoding`."
            ) from None

    def _find_undecodable_line(self) -> int:
        line_pairs = zip(self.iter_lines("replace"), self.iter_lines("ignore"), strict=False)
        number = 0
        for number, (replaced, ignored) in enumerate(line_pairs, 1):
            if replaced != ignored:
                return number
        return number + 1

    def iter_lines(self, errors: str = "strict") -> Iterator[str]:
        """Yield the lines with their line endings, enforcing the line length limit."""
        max_length = limits.MAX_LINE_LENGTH
        with self.open_text(errors) as stream:
            while line := stream.readline(max_length + 1):
                if len(line) > max_length:
                    raise DataError(
                        f"{self.name} has a line that exceeds the limit of {max_length:,} characters. "
                        f"The limit for a cell is {limits.MAX_CELL_LENGTH:,} characters."
                    )
                yield line


def _is_mostly_utf8(lines: list[bytes]) -> bool:
    """Return whether `lines` have more valid UTF-8 than text in another encoding would have by chance."""
    valid_parts = [line.decode(errors="ignore").encode() for line in lines]
    valid_line_count = sum(map(bytes.__eq__, lines, valid_parts))
    valid_count, total_count = (len(b"".join(parts).translate(None, _ASCII_BYTES)) for parts in (valid_parts, lines))
    return 20 * valid_line_count >= len(lines) or 3 * valid_count >= 2 * total_count
