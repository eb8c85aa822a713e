import pytest

from common.errors import UserError
from tests.support.configs import check, config_of


def pool(**fields):
    return config_of({"resource": "a.com/b", **fields})


def test_each_card_is_cut_by_its_own_size_less_what_is_reserved(tmp_path):
    report = check(tmp_path, pool(memoryUnit="GiB"), "1xt4,1xv100-32gb")
    assert [device["cut"]["units"] for device in report["devices"]] == [14, 31]
    assert report["resources"] == {"a.com/b": 45}
    assert check(tmp_path, pool(memoryUnit="GiB", overcommit=2), "1xt4")["resources"] == {
        "a.com/b": 29
    }


def test_instances_are_shared_like_gpus(tmp_path):
    report = check(tmp_path, pool(memoryUnit="GiB"), "1xa100-40gb", "--mig", "3g.20gb,1g.5gb=2")
    assert report["resources"] == {"a.com/b": 19 + 4 + 4}


@pytest.mark.parametrize(
    ("fields", "request_size", "pods", "limit"),
    [
        ({"memoryUnit": "100MiB"}, "1500MiB", 16, "memory: 243 x 100 MiB a device, with 300 MiB"),
        ({"memoryUnit": "1GiB"}, "1500MiB", 11, "memory"),
        ({"replicas": 24}, "1500MiB", 16, "the scheduler admits 24"),
        ({"replicas": 8}, "1500MiB", 8, "replicas"),
        ({"replicas": 24, "mps": True, "onePerContainer": True}, "1500MiB", 0, "1013 MiB at most"),
        ({"memoryUnit": "512MiB", "mps": True, "overcommit": 2}, "100", 48, "48 clients"),
        ({}, "1500MiB", 1, "a whole one"),
        ({"memoryUnit": "1GiB", "overcommit": 2}, "30GiB", 0, "a device has 24318 MiB"),
    ],
)
def test_how_many_pods_fit_and_what_limits_them(fields, request_size, pods, limit, tmp_path):
    fit = check(tmp_path, pool(**fields), "1xrtx3090", "--request", request_size)["fits"]["a.com/b"]
    assert fit["pods"] == pods
    assert limit in fit["limited_by"]


@pytest.mark.parametrize(
    ("text", "simulate", "message"),
    [
        (
            pool(memoryUnit="1MiB"),
            "8xv100-32gb",
            "260080 units.*smallest memory unit that fits is 3MiB",
        ),
        (pool(memoryUnit="2MiB"), "8xv100-32gb", "fits is 3MiB"),
        (pool(replicas=10000), "8xt4", "give fewer replicas"),
        (pool(replicas=49, mps=True), "1xh200", "serves 48 clients there; give at most 48"),
        (pool(replicas=30, mps=True), "1xt4", "too small for a CUDA context; give at most 29"),
        (pool(memoryUnit="16GiB"), "1xt4", "less than one unit"),
        (
            config_of(
                {"resource": "a.com/b", "devices": 0, "memoryUnit": 1}, {"resource": "a.com/b"}
            ),
            "2xt4",
            "give each its own name",
        ),
    ],
)
def test_what_the_hardware_cannot_serve_is_refused_with_the_fix(text, simulate, message, tmp_path):
    with pytest.raises(UserError, match=message):
        check(tmp_path, text, simulate)
