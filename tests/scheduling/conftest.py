import pytest

pytest.register_assert_rewrite("tests.scheduling.audit", "tests.scheduling.simulation")


@pytest.fixture
def sim():
    """Whatever state the test leaves, a drain must then end every request and every engine."""
    from tests.scheduling.simulation import Simulation

    yield (simulation := Simulation())
    simulation.wind_up()
