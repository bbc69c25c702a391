import pytest

from stageline.common.errors import NoSession
from stageline.common.waiting import Wait
from stageline.pipeline import PipelineFull
from stageline.server import sessions as module
from stageline.server.budget import Budget
from stageline.server.replies import ReplyCache
from tests.support.models import lookup_config
from tests.support.observe import eventually


def test_a_session_expires_unless_in_use_and_frees_what_it_held(start, tmp_path, monkeypatch):
    engine = start(lookup_config(tmp_path, queue={"unread": "4KiB"}))._engine
    sessions = module.Sessions(engine, Budget(40), ReplyCache(40))
    keys = [sessions.open({}) for _ in range(5)]
    for key in keys:
        with sessions.use(key) as session:
            session.set_inputs({"i": [1]})
            if key != keys[-1]:
                session.run(Wait(0))
    eventually(lambda: not engine.busy)
    assert 0 < sessions.expire() < module.LIFETIME and sessions.owe_results()

    with pytest.raises(PipelineFull, match="max_buffered"):
        sessions.open({"i": [1] * 5000})

    monkeypatch.setattr(module, "LIFETIME", 0)
    with sessions.use(keys[-1]) as last:
        with pytest.raises(PipelineFull):
            last.run(Wait(0))
        sessions.expire()
        assert not sessions.owe_results()
        last.run(Wait(0))
    with sessions.use(keys[-1]) as last:
        assert last.get_output(Wait())[0] == 20
    with pytest.raises(NoSession), sessions.use(keys[0]):
        pass
    assert len(sessions.open({"i": [1]})) >= 22  # 128 random bits


def test_a_closed_client_leaves_nothing_that_holds_up_others_or_the_exit(serve, tmp_path):
    server = serve(lookup_config(tmp_path, queue={"unread": "4KiB"}))
    for _ in range(8):
        with server.client() as client:
            client.set_input("i", [1])
            client.run(timeout=10)
    server.process.terminate()
    assert server.process.wait(15) == 0  # the drain timeout is 30 s
