import json

import pytest

from common.config.pools_file import read_pools
from common.config.settings import resolve_settings
from common.errors import NewerFormat, UserError
from common.hardware.simulator.models import parse_simulation
from common.model.pools import Applied, Pool
from services.mig.resolve import resolve
from tests.support.records import EPOCH, by_id, gpu, instance

CLEAN = """\
version: 1
pools:
  - resource: example.com/small
    devices: [1:0, 1g.5gb]
  - resource: nvidia.com/gpu
"""
POOLS = (Pool("example.com/small", ("1:0", "1g.5gb")), Pool("nvidia.com/gpu"))
AS_JSON = {
    "version": 1,
    "pools": [
        {"resource": "example.com/small", "devices": ["1:0", "1g.5gb"]},
        {"resource": "nvidia.com/gpu", "devices": "all"},
    ],
}


def read(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_pools(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        f"---\n{CLEAN}---\n",
        f"# für GPUs\n{CLEAN}".encode("cp1252"),
        json.dumps(AS_JSON, indent="\t"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    assert read(tmp_path, content) == POOLS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("devices", "device"), "line 4: unknown key 'device'; use devices"),
        (CLEAN.replace("nvidia.com/gpu", "gpu"), "line 5: a resource is DOMAIN/NAME"),
        (CLEAN.replace("nvidia.com", "kubernetes.io"), "line 5: a resource needs a domain"),
        (CLEAN + "version: 1\n", "line 6: version is given twice"),
        (CLEAN.replace("]", ""), "line 5: .*mend the YAML"),
        ("version: 1\npools: []", "line 2: give a list of at least one"),
        ("version: &a [*a]", "values with its aliases"),
        ("", "holds 0 YAML documents"),
        ("[" * 100000, "is not YAML"),
        ("#" * 300000, "over the limit of 256 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_line(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_a_newer_file_is_refused_as_newer(tmp_path):
    with pytest.raises(NewerFormat):
        read(tmp_path, CLEAN.replace("version: 1", "version: 2"))


def test_a_flag_beats_a_variable_and_an_empty_one_is_unset():
    flags = {"http_port": "1", "node_name": None, "cdi_prefix": None}
    settings = resolve_settings(flags, {"HTTP_PORT": "2", "NODE_NAME": "a\n", "CDI_PREFIX": ""})
    assert (settings.http_port, settings.node_name, settings.cdi_prefix) == (1, "a", "micro.device")


def test_simulate_values():
    assert parse_simulation("1xRTX3090, 2xv100-32gb").models == ("rtx3090", *["v100-32gb"] * 2)
    assert parse_simulation("true").domain == "simulator.com"


DEVICES = by_id(gpu(0), gpu(1, partitioned=True), instance(1, 0), gpu(2, partitioned=True))


def resources(applied):
    return {id: assignment.resource for id, assignment in applied.assignments.items()}


@pytest.mark.parametrize("pick", ["1", "1:0", "GPU-1", "MIG-1-0", "3g.20gb"])
def test_a_pool_picks_by_index_uuid_or_profile(pick):
    applied, _ = resolve([Pool("a/b", (pick,))], DEVICES, EPOCH, Applied(), set(), {})
    assert resources(applied) == {"MIG-1-0": "a/b"}
    assert applied.left_out == {
        "GPU-0": "no pool in the config picks it",
        "GPU-2": "it is in MIG mode, and has no instance",
    }


def test_a_device_changes_its_resource_only_when_free():
    before, _ = resolve([Pool("a/old")], DEVICES, EPOCH, Applied(), set(), {})
    applied, moving = resolve([Pool("a/new", ("*a100*",))], DEVICES, EPOCH, before, {"GPU-0"}, {})
    assert resources(applied) == {"GPU-0": "a/new", "MIG-1-0": "a/old"}
    assert list(moving) == ["MIG-1-0"]
