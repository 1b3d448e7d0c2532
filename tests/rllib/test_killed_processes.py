"""What a killed buffer leaves behind, and who clears it up."""

import platform
import tempfile

import pytest

import diskreplay as dr
from diskreplay.rllib import ReplayBuffer
from tests.helpers import start_python


def test_a_temporary_store_and_a_states_tag_go_only_once_their_process_is_dead(
    path, tmp_path, monkeypatch
):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    code = """
        from diskreplay.rllib import ReplayBuffer
        buffer, state = ReplayBuffer(), ReplayBuffer(path=sys.argv[1]).get_state()
        print(flush=True)
        time.sleep(60)
    """

    def left_after_clearing_up():
        ReplayBuffer().close()
        dr.gc(path)
        with dr.open(path) as store:
            return len(list(temporary.iterdir())), len(store.tags)

    with start_python(code, path) as process:
        process.stdout.readline()
        found = left_after_clearing_up()
        process.kill()
    assert found == (1, 1)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(platform, "node", lambda: "another host")
        assert left_after_clearing_up() == (1, 1)
    assert left_after_clearing_up() == (0, 0)


@pytest.mark.parametrize(("host", "is_kept"), [("worker", True), ("worker-9999999", False)])
def test_a_host_removes_no_tag_of_one_whose_name_begins_alike(path, monkeypatch, host, is_kept):
    ReplayBuffer(path=path).close()
    with dr.open(path, "a") as store:
        store.tag("state-worker-9999999-9999998-0123456789abcdef")  # As version 1.1 names them.
        monkeypatch.setattr(platform, "node", lambda: host)
        ReplayBuffer(path=path).close()
        store.refresh()
        assert bool(store.tags) == is_kept
