"""Gives `vllm.LLM` defaults that fit a small CPU, so that the manual's code needs none of them.

Python imports this at its start if the directory is on PYTHONPATH. It does not import vLLM itself,
since a trainer must work without that.
"""

import functools
import logging
import sys
from importlib.machinery import PathFinder

SMALL = {
    "enforce_eager": True,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "block_size": 32,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": False},
}


class SmallDefaults:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "vllm.entrypoints.llm":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.LLM.__init__ = functools.partialmethod(module.LLM.__init__, **SMALL)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, SmallDefaults)
# vLLM logs a traceback because this set-up has no video decoder, and a traceback fails a page.
logging.getLogger("vllm.utils.import_utils").addFilter(
    lambda record: "torchcodec" not in record.getMessage()
)
