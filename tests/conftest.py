import pytest
from trainers import STEPS, TRAINERS, run

# A package's tests stay in one process, so that they share its finished runs.
EACH = [pytest.param(t, id=t.name, marks=pytest.mark.xdist_group(t.name)) for t in TRAINERS]


@pytest.fixture(scope="session", params=EACH)
def trainer(request):
    return request.param


@pytest.fixture(scope="session")
def finished(trainer, tmp_path_factory):
    """A run that was never stopped, and that drew pictures on its way. Copy it to change it."""
    run_dir = tmp_path_factory.mktemp("finished") / "a run $(x)"
    run(trainer.training(run_dir, "--sample-every", STEPS // 2))
    return run_dir
