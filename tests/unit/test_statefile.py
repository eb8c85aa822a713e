import pytest

from common.errors import NewerFormat
from common.model.health import Trouble
from common.statefile import StateFile, refuse_newer_files


def test_a_record_comes_back(tmp_path):
    StateFile(tmp_path / "a.json", Trouble).save(Trouble("ü", "b"))
    assert StateFile(tmp_path / "a.json", Trouble).load() == Trouble("ü", "b")


@pytest.mark.parametrize("content", [b"", b'{"format":1,"da', b"\xff\0", b'{"format":1,"data":[]}'])
def test_a_damaged_file_is_kept_aside(content, tmp_path):
    file = StateFile(tmp_path / "a.json", Trouble)
    file.path.write_bytes(content)
    refuse_newer_files(tmp_path)
    assert file.load() is None
    (kept,) = tmp_path.iterdir()
    assert kept.name in file.damage
    assert kept.read_bytes() == content


def test_a_newer_file_is_refused_and_left(tmp_path):
    (tmp_path / "a.json").write_text('{"format":2}')
    with pytest.raises(NewerFormat):
        StateFile(tmp_path / "a.json", Trouble).load()
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_only_the_last_five_damaged_copies_are_kept(tmp_path):
    (tmp_path / "b.json.corrupt-1").write_text("another file's")
    (tmp_path / "a.json.corrupt-1/inside").mkdir(parents=True)
    file = StateFile(tmp_path / "a.json", Trouble)
    for number in range(7):
        file.path.write_text(f"damage {number}")
        file.load()
    kept = sorted(path.read_text() for path in tmp_path.iterdir())
    assert kept == ["another file's", *(f"damage {number}" for number in range(2, 7))]
