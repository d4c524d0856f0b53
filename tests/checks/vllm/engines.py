"""A real vLLM engine behind the same few calls, through `LLM` or through `vllm serve`."""

import json
import os
import signal
import socket
import subprocess
import time

import requests
import vllm
from vllm.config import KVTransferConfig

SETTINGS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "block_size": 32,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": False},
    "weight_transfer_config": {"backend": "peerlane"},
}
LIMIT = 600
os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # so that `on_workers` takes a function


def offloading(**more):
    spec = {"spec_module_path": "peerlane.integrations.vllm", "spec_name": "PeerlaneOffloadingSpec"}
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    return config | {"kv_connector_extra_config": spec | {"cpu_bytes_to_use": 32 << 20} | more}


class Engine:
    def follow(self, name, **more):
        self.call("init_weight_transfer_engine", init_info={"name": name, **more})

    def update(self, **info):
        self.call("start_weight_update")
        self.call("update_weights", update_info=info)
        self.call("finish_weight_update")

    def checksums(self):
        sums = self.on_workers("compute_weight_checksums")
        assert all(sums)
        return sums

    def checksums_after_loading(self, folder):
        self.on_workers("reset_weights")
        self.on_workers("reload_weights", weights_path=str(folder))
        return self.checksums()


class InProcess(Engine):
    def __init__(self, model, **settings):
        settings = SETTINGS | settings
        if config := settings.pop("kv_transfer_config", None):
            settings["kv_transfer_config"] = KVTransferConfig(**config)
        self.llm = vllm.LLM(str(model), **settings)

    def call(self, method, **request):
        getattr(self.llm, method)(*[request] * bool(request))

    def on_workers(self, method, **arguments):
        return self.llm.collective_rpc(method, kwargs=arguments)

    def generate(self, prompt):
        """Returns the new tokens, and how many of the prompt's were cached."""
        sampling = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        (output,) = self.llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
        return list(output.outputs[0].token_ids), output.num_cached_tokens

    def forget(self, offloaded):
        return self.llm.reset_prefix_cache(reset_connector=offloaded)

    def close(self):
        self.llm.llm_engine.engine_core.shutdown()


class Served(Engine):
    def __init__(self, model, **settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            host, port = free.getsockname()
        self.url, command = f"http://{host}:{port}", ["vllm", "serve", model]
        served = {"host": host, "port": port, "enable_prompt_tokens_details": True}
        for key, value in (SETTINGS | settings | served).items():
            text = value if isinstance(value, str) else json.dumps(value)
            command += [f"--{key.replace('_', '-')}", *[text] * (value is not True)]
        environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}
        self.process = subprocess.Popen(command, env=environment, start_new_session=True)
        deadline = time.monotonic() + LIMIT
        while True:
            assert self.process.poll() is None
            try:
                requests.get(f"{self.url}/health", timeout=LIMIT).raise_for_status()
                return
            except requests.ConnectionError:
                assert time.monotonic() < deadline
                time.sleep(0.2)

    def call(self, path, /, **request):
        reply = requests.post(f"{self.url}/{path}", json=request or None, timeout=LIMIT)
        if not reply.ok:
            raise RuntimeError(reply.text)
        return reply.json()

    def on_workers(self, method, **arguments):
        return self.call("collective_rpc", method=method, kwargs=arguments)["results"]

    def generate(self, prompt):
        sampling = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
        reply = self.call("v1/completions", prompt=prompt, return_token_ids=True, **sampling)
        details = reply["usage"]["prompt_tokens_details"] or {"cached_tokens": 0}
        return reply["choices"][0]["token_ids"], details["cached_tokens"]

    def forget(self, offloaded):
        return self.call(f"reset_prefix_cache?reset_external={offloaded}")["success"]

    def close(self):
        """Kills it, so that what it leaves behind would stop the next one."""
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
