import bz2
import gzip
import itertools
import lzma

import pytest

from implicit_norms.data.text import decode, unpacked

WORDS = ("plain", "é", "µg", "°C", "€", "Größe", "x²", "“q”")
FORMS = ("a,b\n{},1\n", "{};y\r\n1;2\r\n3;4\r\n", "k,y\r" + "{0},3.5\r" * 50)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_even_the_shortest_files_come_back_as_written(encoding):
    for word, form, end in itertools.product(WORDS, FORMS, ("", "\n")):
        text = form.format(word) + end
        assert decode(text.encode(encoding)) == text


def test_a_given_encoding_is_used_as_it_is():
    assert decode("é\n".encode(), "cp1251") == "Г©\n"
    with pytest.raises(UnicodeError):
        decode("é\n".encode("cp1252"), "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_late_or_before_a_dos_end_mark(encoding):
    late = "a,b\n" * 100_000 + "é,1\n"
    assert decode(late.encode(encoding)) == late
    assert decode("µg,y\r\n1,2\r\n\x1a".encode(encoding)) == "µg,y\r\n1,2\r\n"


@pytest.mark.parametrize("packer", [gzip, bz2, lzma])
def test_any_damage_to_an_archive_is_one_kind_of_error(packer):
    content = b"1.25,3,abc\n" * 1000
    packed = packer.compress(content)
    assert unpacked(packed) == unpacked(content) == content
    for damaged in (packed[:-12], packed[:12] + b"xxxxxxxx" + packed[20:]):
        with pytest.raises(EOFError):
            unpacked(damaged)
