import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from hosts import Network


def pytest_configure(config):
    config.addinivalue_line("markers", "cluster: needs root, for hosts made of network namespaces")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.cluster)


def pytest_runtest_setup():
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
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
