"""An index is encoded and decoded table by table, and only where a table has changed."""

import copy
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.storage import index_file, names
from diskreplay.storage.json_objects import compact_json, object_json, parse_object, parse_value
from tests.helpers import episode, newest_index

keys = st.text('a"\\{},: é\n', max_size=3)
objects = st.dictionaries(keys, st.none() | keys | st.dictionaries(keys, st.integers()), max_size=3)


def parsed(text):
    members, stop = parse_object(text, 0, lambda _, start: parse_value(text, start))
    if stop < len(text):
        raise ValueError("there is more")
    return members


@given(objects, st.sampled_from([None, 1]))
def test_objects_are_written_and_read_as_the_json_module_does(members, indent):
    written = object_json((key, compact_json(value)) for key, value in members.items())
    assert written == json.dumps(members, separators=(",", ":"))
    text = json.dumps(members, indent=indent, ensure_ascii=False)
    assert parsed(text) == members
    for place in range(len(text)):
        damaged = text[:place] + text[place + 1 :]
        try:
            expected = json.loads(damaged)
        except ValueError:
            with pytest.raises(ValueError):  # noqa: PT011
                parsed(damaged)
        else:
            assert parsed(damaged) == expected


def test_a_commit_costs_only_the_table_that_it_changes(store, path):
    tables = ["a", 'b"}', "é"]
    for name in tables:
        store.table(name).add_episode(episode([0, 1]))
    store.flush()
    with (
        dr.open(path, table="a") as other,
        mock.patch.object(index_file, "_table_json", wraps=index_file._table_json) as encode,
        mock.patch.object(index_file, "_parse_table", wraps=index_file._parse_table) as decode,
    ):
        store.table('b"}').resize(7)
        other.refresh()
        assert (encode.call_count, decode.call_count) == (1, 1)
        assert [other.table(name).capacity for name in tables] == [None, 7, None]
    assert list(newest_index(path)["tables"]) == tables


@pytest.mark.parametrize("space", ["\f", "\v", "\xa0"])
def test_only_the_white_space_of_json_is_accepted(space):
    for text in ('{_"a":1}', '{"a"_:1}', '{"a":_1}', '{"a":1_}', '{"a":1}_', '{"a":1,_"b":2}'):
        assert parsed(text.replace("_", " \t\r\n"))["a"] == 1
        with pytest.raises(ValueError):  # noqa: PT011
            parsed(text.replace("_", space))


def test_a_commit_writes_what_was_understood_of_a_table_and_not_its_text(path):
    with dr.open(path, "a") as store:
        store.add_episode(episode([0, 1]))
    content = newest_index(path)
    expected = copy.deepcopy(content["tables"])
    # A page without segments is no part of the state, so garbage collection deletes its file.
    page = names.new_page(content["version"])
    (path / page).parent.mkdir(exist_ok=True)
    (path / page).write_bytes(index_file.seal([]))
    content["tables"]["default"]["segments"].append({"page": page})
    content["tables"]["default"]["unknown"] = 1
    file = path / names.index_file(content["version"])
    file.write_bytes(index_file.seal_json(json.dumps(content, indent=1)))
    with dr.open(path, "a") as store:
        store.update_attrs({"a": 1})
    assert newest_index(path)["tables"] == expected
    assert max((path / "index").glob("*.json")).read_bytes().count(b"\n") == 1
