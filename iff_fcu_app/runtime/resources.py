"""Sizes Ray to the machine, or to a cluster."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from iff_fcu_app.core.config import ComputeSettings
from iff_fcu_app.core.errors import InputError

# NVIDIA, AMD and WSL. Without any of them, PyTorch's import would take seconds to say "no GPU".
GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
RESOURCES_VARIABLE = "IFF_FCU_RESOURCES"


@dataclass(frozen=True)
class Resources:
    sites: int
    workers: int  # sites that compute at a time
    threads: int  # of each worker
    gpus: int
    # What a worker takes of Ray's resources. On one machine, Ray's CPUs count workers.
    cpus_each: int = 1
    gpus_each: float = 0
    address: str = ""  # of a cluster

    @classmethod
    def of_machine(cls, compute: ComputeSettings, sites: int) -> "Resources":
        if address := compute.ray_address:
            workers, cpus = min(compute.workers or sites, sites), compute.site_cpus
            return cls(sites, workers, cpus, 0, cpus, compute.site_gpus, address)
        import joblib  # which, unlike os, honours a container's quota and the CPU affinity

        return cls.fit(compute, sites, cores=joblib.cpu_count(), gpus=usable_gpus(compute))

    @classmethod
    def fit(cls, compute: ComputeSettings, sites: int, *, cores: int, gpus: int) -> "Resources":
        asked = compute.workers or min(gpus or cores, sites)
        workers = min(asked, sites)
        share = (10_000 // math.ceil(workers / gpus)) / 10_000 if gpus else 0
        return cls(sites, workers, max(1, cores // asked), gpus, gpus_each=share)

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of_job(cls) -> "Resources | None":
        """In the processes of a simulation that the launcher has started."""
        return cls(**json.loads(text)) if (text := os.environ.get(RESOURCES_VARIABLE)) else None

    def workers_on(self, nodes: Iterable[Mapping[str, float]], free: Mapping[str, float]) -> int:
        """Ray would keep a worker that does not fit waiting for ever."""

        def room(has: Mapping[str, float]) -> int:
            by_gpu = int(has.get("GPU", 0)) * int(1 / self.gpus_each) if self.gpus_each else self.workers
            return min(int(has.get("CPU", 0)) // self.cpus_each, by_gpu)

        if not (workers := min(self.workers, sum(map(room, nodes)), room(free))):
            raise InputError(
                f"The Ray cluster has no room for a site with compute.site-cpus = {self.cpus_each} and "
                f"compute.site-gpus = {self.gpus_each:g}. In all, {free.get('CPU', 0):g} CPUs and "
                f"{free.get('GPU', 0):g} GPUs are free. Lower those shares, or wait for its other jobs."
            )
        return workers

    def __str__(self) -> str:
        if self.address:
            return (
                f"Ray cluster: {self.address}. Each site's CPUs: {self.cpus_each}. GPUs: {self.gpus_each:g}."
            )
        return f"Ray workers: {self.workers}. Threads of each: {self.threads}. GPUs: {self.gpus}."


def usable_gpus(compute: ComputeSettings) -> int:
    if compute.device == "cpu" or compute.ray_address:
        return 0
    if compute.device == "auto" and not any(Path(file).exists() for file in GPU_DEVICE_FILES):
        return 0
    import torch

    from iff_fcu_app.ml.device import Device

    return torch.cuda.device_count() if Device.choose(compute).target.type == "cuda" else 0
