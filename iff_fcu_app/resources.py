"""Sizes Ray to the machine."""

import math
from dataclasses import dataclass
from pathlib import Path

import joblib

from iff_fcu_app.config import ComputeSettings

# NVIDIA, AMD and WSL. Without any of them, PyTorch's import would take seconds to say "no GPU".
GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Resources:
    sites: int
    workers: int  # sites that compute at a time
    threads: int  # of each worker
    gpus: int

    @classmethod
    def of_machine(cls, compute: ComputeSettings, sites: int) -> "Resources":
        # joblib, unlike os, honours a container's quota and the CPU affinity.
        return cls.fit(compute, sites, cores=joblib.cpu_count(), gpus=usable_gpus(compute))

    @classmethod
    def fit(cls, compute: ComputeSettings, sites: int, *, cores: int, gpus: int) -> "Resources":
        workers = compute.workers or min(gpus or cores, sites)
        return cls(sites, min(workers, sites), max(1, cores // workers), gpus)

    def federation_config(self) -> str:
        """Ray's CPUs count workers here, because it starts a process for each CPU that it is told of."""
        per_gpu = math.ceil(self.workers / self.gpus) if self.gpus else 0
        share = (10_000 // per_gpu) / 10_000 if per_gpu else 0.0
        return (
            f"num-supernodes={self.sites} client-resources-num-cpus=1 client-resources-num-gpus={share} "
            f"init-args-num-cpus={self.workers} init-args-num-gpus={self.gpus}"
        )

    def __str__(self) -> str:
        return f"Ray workers: {self.workers}. Threads of each: {self.threads}. GPUs: {self.gpus}."


def usable_gpus(compute: ComputeSettings) -> int:
    if compute.device == "cpu":
        return 0
    if compute.device == "auto" and not any(Path(file).exists() for file in GPU_DEVICE_FILES):
        return 0
    import torch

    from iff_fcu_app.core.device import Device

    return torch.cuda.device_count() if Device.choose(compute).target.type == "cuda" else 0
