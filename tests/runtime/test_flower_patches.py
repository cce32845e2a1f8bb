from functools import partial

import pytest
from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
from flwr.simulation.ray_transport import ray_actor
from ray._private.node import Node

from iff_fcu_app.core.errors import JobError
from iff_fcu_app.runtime import flower_patches

TARGETS = [
    (flower_patches.lighten_ray, Node, "start_monitor"),
    (flower_patches.lighten_ray, Node, "start_api_server"),
    (partial(flower_patches.size_pool, 1), ray_actor, "pool_size_from_resources"),
    (flower_patches.replace_failed_workers, RayBackend, "process_message"),
]


@pytest.mark.parametrize(("patch", "owner", "name"), TARGETS)
def test_a_patch_replaces_its_target_and_refuses_if_that_is_gone(monkeypatch, patch, owner, name):
    for _, each_owner, each in TARGETS:  # so that all are put back
        monkeypatch.setattr(each_owner, each, getattr(each_owner, each))
    original = getattr(owner, name)
    patch()
    assert getattr(owner, name) is not original
    setattr(owner, name, None)
    with pytest.raises(JobError, match=name):
        patch()
