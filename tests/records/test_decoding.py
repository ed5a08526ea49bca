import pytest

from macml.runner.errors import BadInput
from macml.runner.records.decoding import decode

WESTERN = [
    "Größe;Preis\r\n1,5;3 €\r\n",
    "kind,message\nad,Boots now å£12 at stall 1\n",
    "nom,ville\nHélène,Besançon\n",
    "a,b\n" + "1,x\n" * 3000 + "2,café\n" + "1,x\n" * 3000,
]
OTHERS = [
    "a,b\nहिन्दी,中文\n",
    "\x1b[1m━━━━━━━━\x1b[0m \b\b\b\b 3/3\n" * 30,
    "✓→★😀,$#@!\n" * 20,
    "1,2\n",
    "\n",
    "a,b\n✓,1\n✗,0\n",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_comes_back_as_it_was_saved(encoding):
    for text in WESTERN + OTHERS * (encoding != "cp1252"):
        assert decode(text.encode(encoding), "file")[0] == text


def test_a_named_encoding_is_used_or_blamed():
    assert decode("Köln".encode("mac_roman"), "file", "mac_roman") == ("Köln", "mac_roman")
    with pytest.raises(BadInput, match=r"file cannot be read as utf-8 .* Check it\."):
        decode("Köln".encode("cp1252"), "file", "utf-8", "Check it.")
