import itertools

import pytest

from implicit_norms.data.text import decode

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
