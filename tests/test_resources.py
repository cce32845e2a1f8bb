import pytest

from iff_fcu_app.config import ComputeSettings
from iff_fcu_app.resources import Resources


@pytest.mark.parametrize(
    ("cores", "gpus", "asked", "workers", "threads"),
    [
        (1, 0, 0, 1, 1),
        (2, 0, 0, 2, 1),
        (64, 0, 0, 5, 12),
        (16, 1, 0, 1, 16),
        (16, 2, 0, 2, 8),
        (16, 8, 0, 5, 3),
        (16, 1, 3, 3, 5),
        (16, 2, 5, 5, 3),
        (16, 0, 16, 5, 1),
        (1, 0, 2, 2, 1),
    ],
)
def test_ray_is_sized_to_the_machine(cores, gpus, asked, workers, threads):
    resources = Resources.fit(ComputeSettings(workers=asked), 5, cores=cores, gpus=gpus)
    assert (resources.workers, resources.threads) == (workers, threads)

    # Flower starts as many actors as fit, and hangs if none does.
    config = {
        key: float(value) for key, value in (p.split("=") for p in resources.federation_config().split())
    }
    assert config["init-args-num-cpus"] / config["client-resources-num-cpus"] == workers
    share = config["client-resources-num-gpus"]
    assert (gpus * int(1 / share) >= workers) if gpus else share == 0
