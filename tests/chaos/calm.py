"""Wait for calm, and time how long the agent takes to agree with the kubelet."""

import time
from typing import NamedTuple

import redis

from tests.chaos import agreement, truth
from tests.chaos.agreement import Record, World
from tests.chaos.api import ApiAway

LOOK_SECONDS = 0.2
LONGEST_SECONDS = 120


class NotCalm(Exception):
    pass


class Outcome(NamedTuple):
    world: World | None
    pods: dict
    violations: list
    ledger_seconds: float


def await_agreement(node, api, within, more=lambda world: ()):
    """Every fault is healed. Calm begins anew whenever the kubelet's own account changes."""
    began = calm_since = moved_at = time.monotonic()
    world, pods, grants, steps, slowest = None, {}, None, None, 0.0
    while (now := time.monotonic()) - began < LONGEST_SECONDS:
        try:
            if starting := node.still_starting():
                raise NotCalm(f"{starting} did not start")
            pods = api.pods()
            granted, offered = truth.grants(pods), truth.offered_units()
            node.mirror.redis.ping()
        except (NotCalm, ApiAway, truth.KubeletAway, redis.RedisError) as error:
            grants, complaints = None, [("calm", f"it never came: {error}")]
            time.sleep(LOOK_SECONDS)
            continue
        leaving = [name for name, pod in pods.items() if "deletionTimestamp" in pod["metadata"]]
        if granted != grants:
            grants, calm_since = granted, now
        try:
            records = Record.read(node.keys), Record.read(node.mirror)
        except redis.RedisError as error:  # the node's Redis is the agent's to bring back
            late, complaints = [("ledger", f"it cannot be read: {error}")], []
        else:
            world = World(grants, offered, truth.hardware(node.sim_dir), *records)
            late = list(agreement.ledgers(world))
            complaints = [*agreement.the_rest(world), *more(world)]
            # Orders take turns, and one that moves on does not hang.
            seen = {id: (job["state"], job["step"]) for id, job in world.node.jobs.items()}
            seen = seen, node.helpers_work()
            if seen != steps or leaving:
                steps, moved_at = seen, now
        if late:
            slowest = max(slowest, now - calm_since)
        if late and now - calm_since > within:
            return Outcome(world, pods, late + complaints, slowest)
        if not (late or complaints) or now - max(calm_since, moved_at) > within:
            return Outcome(world, pods, complaints, slowest)
        complaints += late
        time.sleep(LOOK_SECONDS)
    return Outcome(world, pods, complaints, slowest)
