import pytest

from common.kube.candidates import candidate_of
from common.kube.demand import demand_of
from common.model.demand import Request
from common.placement.shared import Stock, place_pod

NODE = {
    "metadata": {"name": "n", "labels": {"pool": "a", "memory": "40"}},
    "spec": {"taints": [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]},
    "status": {"allocatable": {"cpu": "2", "x.com/mem": "1k"}},
}
ANY = [{"operator": "Exists"}]


def affinity(*terms):
    expressions = [{"key": k, "operator": o, "values": v} for k, o, *v in terms]
    required = {"nodeSelectorTerms": [{"matchExpressions": [e]} for e in expressions]}
    node = {"requiredDuringSchedulingIgnoredDuringExecution": required}
    return {"affinity": {"nodeAffinity": node}, "tolerations": ANY}


@pytest.mark.parametrize(
    ("spec", "causes"),
    [
        ({}, ["taint"]),
        ({"tolerations": [{"key": "gpu", "value": "yes"}]}, []),
        ({"tolerations": [{"key": "gpu", "value": "no"}]}, ["taint"]),
        ({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, ["taint"]),
        ({"tolerations": ANY, "nodeSelector": {"pool": "b"}}, ["selector"]),
        (affinity(("pool", "NotIn", "a"), ("memory", "Gt", "30")), []),
        (
            affinity(("pool", "DoesNotExist"), ("memory", "Lt", "30"), ("pool", "Gt", "1")),
            ["selector"],
        ),
    ],
)
def test_objections(spec, causes):
    candidate = candidate_of(NODE, spec)
    assert [cause for cause, _ in candidate.objections] == causes
    assert candidate.allocatable == {"x.com/mem": 1000}


def test_sidecars_add_up_and_init_containers_do_not():
    def asking(count, **more):
        return {"resources": {"limits": {"cpu": "1", "x.com/mem": count}}, **more}

    spec = {
        "containers": [asking("2")],
        "initContainers": [asking("5"), asking("1", restartPolicy="Always")],
    }
    demand = demand_of({"metadata": {"namespace": "a", "name": "b"}, "spec": spec})
    assert demand.requests == {"x.com/mem": Request((1, 2), 5)}

    spec["initContainers"] += [asking("5"), asking("2")]  # these run beside the sidecar
    demand = demand_of({"metadata": {"namespace": "a", "name": "b"}, "spec": spec})
    assert demand.requests == {"x.com/mem": Request((1, 2), 5, sidecars_before=1)}
    assert demand.requests["x.com/mem"].total == 6


@pytest.mark.parametrize(
    ("wish", "taken"),
    [
        (Request((6,)), None),
        (Request((4, 5)), {"a": 4, "b": 5}),
        (Request((2, 2), init=4), {"a": 4}),
        (Request((5,), init=1), None),  # the init container's unit ties it to the smaller device
        (Request((2,), init=5, sidecars_before=1), {"a": 2, "b": 5}),
        (Request((5,), init=5, sidecars_before=1), None),
    ],
)
def test_each_container_needs_one_device(wish, taken):
    assert place_pod({"a": Stock(8, 4), "b": Stock(8, 5)}, wish, packs=True) == taken
