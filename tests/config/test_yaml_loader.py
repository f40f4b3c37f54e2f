import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcrib.config.yaml_loader import YamlError, load_yaml

DOCUMENT = b"""\
base: &base
  size: 1.10
items:
  - first
  - <<: *base
    name: no
copy: *base
"""
JSON_TEXT = st.text(st.characters(codec="ascii"), max_size=10).filter(lambda text: text != "<<")
JSON_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | JSON_TEXT,
    lambda children: st.lists(children) | st.dictionaries(JSON_TEXT, children),
    max_leaves=10,
)


@given(JSON_DATA, st.booleans())
def test_json_loads_as_itself(data, strict):
    assert load_yaml(json.dumps(data, indent=1).encode(), strict=strict).data == data


def test_aliases_and_merge_keys_are_resolved():
    assert load_yaml(DOCUMENT).data == {
        "base": {"size": 1.1},
        "items": ["first", {"size": 1.1, "name": "no"}],
        "copy": {"size": 1.1},
    }


@pytest.mark.parametrize(
    ("location", "expected_line"),
    [
        (("base",), 1),
        (("items", 0), 4),
        (("items", 1, "name"), 6),
        (("items", 1, "size"), 2),
        (("copy",), 7),
        (("items", 1, "missing"), 5),
        (("missing",), None),
    ],
)
def test_a_location_gives_its_line(location, expected_line):
    assert load_yaml(DOCUMENT).find_line(location) == expected_line


def test_only_strict_mode_rejects_a_duplicate_key_with_an_equal_value():
    content = b"items:\n- a: 1\n  a: 1\n"
    assert load_yaml(content).data == {"items": [{"a": 1}]}
    with pytest.raises(YamlError, match="line 3: This key is given twice") as raised:
        load_yaml(content, strict=True)
    assert raised.value.location == ("items", 0, "a")


@pytest.mark.parametrize("strict", [False, True])
def test_a_syntax_error_does_not_quote_the_source(strict):
    with pytest.raises(YamlError, match="line 1") as raised:
        load_yaml(b"key: hunter2: x", strict=strict)
    assert "hunter2" not in str(raised.value)
