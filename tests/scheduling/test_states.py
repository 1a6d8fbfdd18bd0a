import pytest

from trt_async.scheduling.states import (
    ENGINE,
    JOB,
    LANE,
    REQUEST,
    EngineState,
    IllegalMove,
    JobState,
    LaneState,
    Move,
    RequestState,
)


@pytest.mark.parametrize(
    ("table", "state", "move", "message"),
    [
        (REQUEST, RequestState.STARTED, Move.EXPIRE, "RequestState started has no move expire"),
        (REQUEST, RequestState.ANSWERED, Move.FAIL, "RequestState answered has no move fail"),
        (JOB, JobState.LAUNCHED, Move.FINISH, "JobState launched has no move finish"),
        (LANE, LaneState.RUNNING, Move.RUN, "LaneState running has no move run"),
        (ENGINE, EngineState.CLOSED, Move.DRAIN, "EngineState closed has no move drain"),
    ],
)
def test_an_illegal_move_names_the_state_and_the_move(table, state, move, message):
    with pytest.raises(IllegalMove, match=message):
        table[state, move]


def test_an_engine_that_is_serving_cannot_be_reported_closed(sim):
    audit = sim.add_engine()
    with pytest.raises(IllegalMove, match="serving has no move finish"):
        sim.scheduler.closed(audit.engine, sim.now)
