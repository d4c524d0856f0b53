"""vLLM's CPU platform as it is on other processors than x86, where it needs no Triton."""

import sys
from pathlib import Path

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PortableCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(Path(sys.prefix, "kernels.so"))
