"""Strategies that spoil valid documents, which reaches deeper into a parser than random bytes."""

import copy
import json

from hypothesis import settings
from hypothesis import strategies as st

# As JSON's text, since Python could not hold or write some of them.
ODD_VALUES = (
    *("null", "true", "0", "-1", "1.5", "[]", "{}", "[null]", '[""]', '{"": {}}', "[[0, 0]]"),
    *("NaN", "Infinity", "1e308", "-1e308", "1e999", "5e-324", str(2**63), str(-(2**63))),
    *("9" * 12, "9" * 400, "9" * 5000, "[" * 2000 + "]" * 2000, '{"a":' * 2000 + "0" + "}" * 2000),
    *('""', '" "', '"."', '"x"', '"\\u0000"', '"\\ud800"', '"\\u00b2"', '"\\u0663"', '"1.2.3"'),
    *('"1e99"', '"1Zi"', '"~nobody-at-all"', f'"{"9" * 5000}"', f'"{"a." * 2000}"', '"["'),
    *('"0001-01-01T00:00:00+23:59"', '"9999-12-31T23:59:59-23:59"', '"0001-01-01T00:00:00"'),
    *('"2026-01-01T00:00:00"', '"9999-12-31T23:59:59Z"'),
)
ODD_BYTES = (
    *(b"\xff", b"\0", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"\t", b"\r", b"\n", b"\n---\n", b"- "),
    *(b"&a ", b"*a", b"<<: ", b"!!binary ", b"!!null ", b"? ", b"|", b"%YAML ", b'"', b"{", b"["),
    *(b'"\\U99999999"', b'"\\UFFFFFFFF"', b"&a [*a]", b"%YAML 1." + b"9" * 5000 + b"\n---\n"),
)
_HOLE = "\N{OBJECT REPLACEMENT CHARACTER}"


def examples(share):
    """This share of the profile's examples, so that the long run grows with it."""
    return settings(max_examples=max(1, int(settings.default.max_examples * share)))


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def with_value(document, path, text):
    """The document as JSON, with this text at the path; with None, without that place."""
    holder = [copy.deepcopy(document)]
    *parents, last = (0, *path)
    parent = holder
    for key in parents:
        parent = parent[key]
    if text is None:
        del parent[last]
    else:
        parent[last] = _HOLE
    return "".join(map(json.dumps, holder)).replace(json.dumps(_HOLE), text or "").encode()


odd_texts = st.one_of(
    st.text(max_size=12),
    st.text("0123456789.,:=+-_/ eEgGiIbBmMcsdh~²٣", max_size=10),
    st.sampled_from([text.strip('"') for text in ODD_VALUES]),
)


@st.composite
def spoiled_json(draw, document):
    """With one value replaced or removed, or a field added."""
    path = draw(st.sampled_from(list(places(document))))
    text = draw(st.sampled_from((None, *ODD_VALUES)) | odd_texts.map(json.dumps))
    if isinstance(document, dict) and draw(st.integers(0, 19)) == 19:
        return with_value(document | {"unknown": 0}, ("unknown",), text)
    return with_value(document, path, text)


@st.composite
def spoiled_bytes(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        end = start + draw(st.sampled_from((0, 1, 5, len(content))))
        filling = draw(st.sampled_from(ODD_BYTES) | st.binary(max_size=4))
        content = content[:start] + filling + content[end:]
    return content


def spoiled(document):
    values = spoiled_json(document)
    raw = spoiled_bytes(json.dumps(document).encode())
    return st.sampled_from((values, values, raw)).flatmap(lambda strategy: strategy)
