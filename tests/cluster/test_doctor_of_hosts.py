import json
import subprocess
import sys

import pytest

from peerlane._cli.doctor import network


def test_the_doctor_checks_nixl_and_the_interfaces(a):
    def checks():
        doctor = a.start(
            sys.executable, "-m", "peerlane", "doctor", "--json", stdout=subprocess.PIPE
        )
        return {
            each["name"]: each for each in json.loads(doctor.communicate(timeout=60)[0])["checks"]
        }

    found = checks()
    assert (found["NIXL"]["status"], found["interfaces"]["detail"]) == (
        "ok",
        "network= can be eth0",
    )
    a.ip("address flush dev eth0")
    assert checks()["interfaces"]["status"] == "warning"


@pytest.mark.parametrize(
    ("state", "finding"), [("1: DOWN", "none of mlx5_0:1 is active"), ("4: ACTIVE", "uses TCP")]
)
def test_an_adapter_that_cannot_be_used_is_a_warning(tmp_path, state, finding):
    (port := tmp_path / "sys/class/infiniband/mlx5_0/ports/1").mkdir(parents=True)
    (port / "state").write_text(state)
    *_, rdma = network.cluster(tmp_path)
    assert (rdma.status, finding in rdma.detail) == ("warning", True)
