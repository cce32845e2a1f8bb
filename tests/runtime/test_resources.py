import pytest

from iff_fcu_app.core.config import ComputeSettings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.runtime.resources import Resources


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

    # Ray would keep a worker that does not fit waiting for ever.
    share = resources.gpus_each
    assert (gpus * int(1 / share) >= workers) if gpus else share == 0


@pytest.mark.parametrize(
    ("shares", "nodes", "free", "workers"),
    [
        ({}, [{"CPU": 64}] * 9, {"CPU": 576}, 5),  # never more than the sites
        ({"workers": 2}, [{"CPU": 64}], {"CPU": 64}, 2),
        ({"site-cpus": 4}, [{"CPU": 6}, {"CPU": 6}], {"CPU": 12}, 2),  # a worker lies on one node
        ({"site-cpus": 2}, [{"CPU": 16}], {"CPU": 7}, 3),  # the rest is busy
        ({"site-gpus": 0.4}, [{"CPU": 8, "GPU": 2}, {"CPU": 8}], {"CPU": 16, "GPU": 2}, 4),  # and on one GPU
        ({"site-gpus": 0.5}, [{"CPU": 8}], {"CPU": 8}, 0),
        ({"site-cpus": 8}, [{"CPU": 4}, {"CPU": 4}], {"CPU": 8}, 0),
    ],
)
def test_a_cluster_gets_the_workers_that_fit(shares, nodes, free, workers):
    resources = Resources.of_machine(ComputeSettings(**{"ray-address": "head:6379", **shares}), 5)
    assert resources.threads == shares.get("site-cpus", 1)
    if workers:
        assert resources.workers_on(nodes, free) == workers
    else:
        with pytest.raises(InputError, match="no room for a site"):
            resources.workers_on(nodes, free)
