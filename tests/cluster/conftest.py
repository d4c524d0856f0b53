import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
from hosts import Network


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.cluster)


def pytest_runtest_setup():
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces, as root has")
    if not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs `ip` and `nft`, from iproute2 and nftables")
    if not importlib.util.find_spec("nixl_cu12"):
        pytest.skip("needs peerlane[cluster]; `make test-cluster` installs it")


@pytest.fixture
def network():
    with Network() as network:
        yield network


@pytest.fixture
def a(network):
    return network.add_host()


@pytest.fixture
def b(network):
    return network.add_host()


@pytest.fixture
def c(network):
    return network.add_host()
