"""What a transport's process really listens on, in a network of its own with several addresses."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import require_backend
from tests.support.sysfs import SWITCH_A, add_card

NEAR, FAR, TRANSLATED = "10.78.0.1", "10.79.0.1", "10.80.0.1"
ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]
NETWORK = f"""
    mount -t sysfs sysfs /sys
    ip link set lo up && ip link add name near type veth peer name far
    ip address add {NEAR}/24 dev near && ip link set near up
    ip address add {FAR}/24 dev far && ip link set far up
    exec "$@"
"""
PROGRAM = """
import json, os, pathlib, sys, psutil, kvtransfer
kvtransfer.hardware.ROOT = pathlib.Path(sys.argv[1])
try:
    transport = kvtransfer.Transport(kvtransfer.shared_buffer(4096), **json.loads(sys.argv[2]))
    opened = " ".join(transport.paths)
except kvtransfer.Unavailable as error:
    opened = str(error)
sockets = [each.laddr.ip for each in psutil.Process().net_connections() if not each.raddr]
print(json.dumps([opened, sockets]), flush=True)
os._exit(0)
"""


@pytest.fixture
def listen(tmp_path):
    if not shutil.which("ip") or subprocess.run([*ISOLATED, "sh", "-ec", NETWORK, "-", "true"]).returncode:
        pytest.skip("needs user namespaces and iproute2")
    # Mooncake cannot start on a card that is only in sysfs, so it is put on its TCP.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MC_", "UCX_"))}
    environment["MC_FORCE_TCP"] = "1"

    def listen(**options):
        command = [
            *ISOLATED,
            "sh",
            "-ec",
            NETWORK,
            "-",
            sys.executable,
            "-c",
            PROGRAM,
            tmp_path,
            json.dumps(options),
        ]
        run = subprocess.run(command, env=environment, text=True, capture_output=True, check=True)
        opened, sockets = json.loads(run.stdout.splitlines()[-1])
        return opened, set(sockets), run.stderr

    return listen


@pytest.fixture
def card(tmp_path):
    require_backend("mooncake")
    add_card(tmp_path, "mlx5_0", SWITCH_A)


def test_auto_on_loopback_with_a_card_stays_on_loopback_and_has_nothing_to_warn_of(listen, card):
    assert listen(host="127.0.0.1") == ("shm tcp", {"127.0.0.1"}, "")


def test_auto_on_one_address_of_several_stays_there_and_says_what_that_costs(listen, card):
    _, sockets, log = listen(host=NEAR)
    assert sockets == {NEAR}
    assert "mooncake: it would listen on every interface" in log


def test_requiring_rdma_does_not_ask_for_every_interface(listen, card):
    error, sockets, _ = listen(host="127.0.0.1", require_rdma=True)
    assert not sockets
    assert "choose it by name" in error
    assert "nixl: it would serve" not in error


@pytest.mark.parametrize("options", [{"host": "0.0.0.0", "advertise_host": NEAR}, {"backend": "mooncake"}])
def test_mooncake_opens_when_it_or_every_interface_is_asked_for(listen, card, options):
    opened, sockets, _ = listen(**options)
    assert "mooncake" in opened.split("/")[0]
    assert "0.0.0.0" in sockets


@pytest.mark.parametrize(
    ("host", "advertised", "expected"),
    [("127.0.0.2", None, "127.0.0.1"), (NEAR, TRANSLATED, NEAR), (FAR, NEAR, FAR), ("0.0.0.0", FAR, FAR)],
)
def test_nixl_listens_on_the_hosts_interface_alone(listen, host, advertised, expected):
    require_backend("nixl")
    assert listen(backend="nixl", host=host, advertise_host=advertised)[:2] == ("nixl/tcp", {expected})
