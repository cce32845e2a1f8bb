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
    """The workers of a simulation, and what each of them gets.

    Attributes:
        sites: The number of simulated sites.
        workers: The number of sites that compute at a time.
        threads: The number of threads of each worker.
        gpus: The number of this machine's GPUs that are used. It is 0 on a cluster.
        cpus_each: How many of Ray's CPUs a worker takes. On one machine, Ray has one CPU for each worker.
        gpus_each: The share of a GPU that a worker takes.
        address: The HOST:PORT of a cluster's head, or "" for a private Ray on this machine.
    """

    sites: int
    workers: int
    threads: int
    gpus: int
    cpus_each: int = 1
    gpus_each: float = 0
    address: str = ""

    @classmethod
    def of_machine(cls, compute: ComputeSettings, sites: int) -> "Resources":
        """Return the resources for this many `sites`, on this machine or the cluster that `compute` names."""
        if compute.ray_address:
            return cls(
                sites=sites,
                workers=min(compute.workers or sites, sites),
                threads=compute.site_cpus,
                gpus=0,
                cpus_each=compute.site_cpus,
                gpus_each=compute.site_gpus,
                address=compute.ray_address,
            )
        import joblib  # which, unlike os, honours a container's quota and the CPU affinity

        return cls.fit(compute, sites, cores=joblib.cpu_count(), gpus=usable_gpus(compute))

    @classmethod
    def fit(cls, compute: ComputeSettings, sites: int, *, cores: int, gpus: int) -> "Resources":
        """Divide one machine among the workers.

        Args:
            compute: The settings. By default there is a worker for each GPU or, without any, for each core.
            sites: The number of sites, which limits the number of workers.
            cores: The number of the machine's usable cores.
            gpus: The number of its usable GPUs.
        """
        asked = compute.workers or min(gpus or cores, sites)
        workers = min(asked, sites)
        gpu_share: float = 0
        if gpus:
            workers_per_gpu = math.ceil(workers / gpus)
            gpu_share = (10_000 // workers_per_gpu) / 10_000  # rounded down, so that all the shares fit
        return cls(sites, workers, threads=max(1, cores // asked), gpus=gpus, gpus_each=gpu_share)

    def as_json(self) -> str:
        """Return the text that `of_job` reads from the environment."""
        return json.dumps(asdict(self))

    @classmethod
    def of_job(cls) -> "Resources | None":
        """Return the resources that the launcher gave this simulation, or None outside such a simulation."""
        text = os.environ.get(RESOURCES_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def workers_on(self, nodes: Iterable[Mapping[str, float]], free: Mapping[str, float]) -> int:
        """Return how many workers fit on a cluster. Ray would keep any other worker waiting for ever.

        Args:
            nodes: Ray's resources on each of the cluster's living nodes.
            free: The resources that are free in the whole cluster.

        Raises:
            InputError: Not even one worker fits.
        """

        def room_in(available: Mapping[str, float]) -> int:
            by_cpu = int(available.get("CPU", 0)) // self.cpus_each
            if not self.gpus_each:
                return min(by_cpu, self.workers)
            by_gpu = int(available.get("GPU", 0)) * int(1 / self.gpus_each)
            return min(by_cpu, by_gpu)

        workers = min(self.workers, sum(room_in(node) for node in nodes), room_in(free))
        if not workers:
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
    """Return how many of this machine's GPUs a job with the settings `compute` can use.

    Raises:
        InputError: The settings ask for CUDA, and the machine has none.
    """
    if compute.device == "cpu" or compute.ray_address:
        return 0
    if compute.device == "auto" and not any(Path(file).exists() for file in GPU_DEVICE_FILES):
        return 0
    import torch

    from iff_fcu_app.ml.device import Device

    return torch.cuda.device_count() if Device.choose(compute).target.type == "cuda" else 0
