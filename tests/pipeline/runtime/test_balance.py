from types import SimpleNamespace

from stageline.pipeline.runtime.balance import Balance


def plan(a, b, other=0):
    parts = {"a": a, "b": b, "other": other}
    return SimpleNamespace(
        stages=[SimpleNamespace(name=n, part=SimpleNamespace(seconds=s)) for n, s in parts.items()]
    )


def live(a, b, other=1):
    return {"a": a, "b": b, "other": other}


EVEN, MOVED = plan(3, 3), plan(2, 4)


def moved():
    balance = Balance([["a", "b"]])
    balance.note(move := balance.look(EVEN, live(6, 3)))
    assert move.slowdowns == {"a": 2, "b": 1} and balance.pays(move, MOVED)
    return balance


def test_noise_or_larger_requests_move_nothing():
    balance = Balance([["a", "b"]])
    assert not any(balance.look(EVEN, each) for each in [live(3.3, 2.8), live(30, 30, 99)])


def test_a_move_does_not_pay_if_another_stage_is_the_slowest_or_the_gain_is_small():
    balance = Balance([["a", "b"]])
    assert not balance.pays(balance.look(EVEN, live(6, 3, other=5.9)), MOVED)
    assert not balance.pays(balance.look(EVEN, live(4, 3)), MOVED)


def test_a_move_that_paid_stays_until_the_speeds_change_again():
    balance = moved()
    assert not any(balance.look(MOVED, live(4, 4)) for _ in range(50))
    assert balance.look(MOVED, live(2, 4)).slowdowns == {"a": 1, "b": 1}


def test_a_move_that_did_not_pay_is_undone_and_tried_ever_more_seldom():
    balance = moved()
    for patience in 10, 20:
        undo = balance.look(MOVED, live(4, 7))
        assert undo.is_undo and undo.slowdowns == {} and "has not paid" in undo.reason
        balance.note(undo)
        *idle, again = (balance.look(EVEN, live(6, 3)) for _ in range(patience))
        assert again and not any(idle)
        balance.note(again)
    balance.note(balance.look(MOVED, live(4, 7)))
    assert balance.look(EVEN, live(3, 6))  # which is something new
