"""Someone who gives jobs and edits the config, and pays no heed to the faults."""

import itertools
import json
import time
from collections import Counter

import redis
from rq import Queue

from tests.chaos.gpus import ALL_GPUS, FIXED_POOLS, POOLED_GPUS
from tests.chaos.node import FIRST
from tests.chaos.workload import MEMORY, MIG, MPS, REPLICA, WHOLE

MIG_GPUS, MOVING_GPUS = POOLED_GPUS[:2], POOLED_GPUS[2:]
LAYOUTS = ({"2g.10gb": 3}, {"3g.20gb": 1, "1g.5gb": 3}, {"1g.5gb": 2, "2g.10gb": 2}, {"3g.20gb": 2})
POOLS = {
    WHOLE: {},
    REPLICA: {"replicas": 3},
    MEMORY: {"memoryUnit": "4GiB"},
    MPS: {"replicas": 3, "mps": True},
}

EXPIRY_SECONDS = 40


class Admin:
    def __init__(self, node, dice, note):
        self.sent, self.config_changes = Counter(), 0
        self.evicting = {}  # the GPU of each job that may evict
        self._expiries = {}
        self._node, self._dice, self._note, self._numbers = node, dice, note, itertools.count()
        self._pools = dict.fromkeys(POOLED_GPUS, WHOLE) | {5: REPLICA, 6: MEMORY}
        if node.name == FIRST:  # beside an MPS pool, no interim plugin would ever run
            self._pools[7] = MPS
        self._write_config()

    def cut_gpus(self):
        self._send("mig_apply", profiles=LAYOUTS[0], gpus=list(MIG_GPUS), when_idle=True)

    def step(self):
        dice = self._dice
        roll, gpu = dice.random(), dice.choice(MIG_GPUS)
        manner = dice.choice([{}, {"when_idle": True}, {"when_idle": True}, {"evict": True}])
        if roll < 0.12:
            self._send("diagnose", gpu=dice.choice(ALL_GPUS), **manner)
        elif roll < 0.5:
            self._send("mig_apply", profiles=dice.choice(LAYOUTS), gpus=[gpu], **manner)
        elif roll < 0.55:
            self._send("mig_disable", gpus=[gpu], **manner)
        elif roll < 0.7:
            self._send(dice.choice(["cordon", "cordon", "drain"]), gpu=dice.choice(ALL_GPUS))
        else:
            self._swap_pools(*dice.sample(MOVING_GPUS, 2))

    def move_to_replicas(self, gpus):
        """One of these, if any is whole. It gives whether one was."""
        whole = sorted(gpu for gpu in gpus if gpu in MOVING_GPUS and self._pools[gpu] == WHOLE)
        if whole:
            self._swap_pools(whole[0], next(i for i, r in self._pools.items() if r == REPLICA))
        return bool(whole)

    def _swap_pools(self, a, b):
        """A swap, so that every kind of pod keeps a pool."""
        self.config_changes += self._pools[a] != self._pools[b]
        self._pools[a], self._pools[b] = self._pools[b], self._pools[a]
        self._write_config()

    def diagnose(self, gpu):
        return self._send("diagnose", gpu=gpu, evict=True)

    def give_back(self, record):
        """Lift the cordons, and clear the verdicts that healed GPUs have left."""
        for hold in record.status.get("holds", ()):
            if hold["owner"] == "cordon":
                self._send("uncordon", gpu=hold["device"])
        for id, health in record.health.items():
            if health["state"] != "healthy" and id.startswith("GPU-"):
                self._send("health_clear", gpu=id)

    def forget_ended(self, jobs):
        """A job that the node does not show may still be in a queue, until it expires."""
        for id in list(self.evicting):
            if jobs[id]["finished"] if id in jobs else time.monotonic() > self._expiries[id]:
                del self.evicting[id], self._expiries[id]

    def _send(self, action, **arguments):
        id = f"{action}-{self._node.name}-{next(self._numbers)}"
        if action == "drain" or arguments.get("evict"):
            self.evicting[id] = arguments["gpu"] if "gpu" in arguments else arguments["gpus"][0]
            self._expiries[id] = time.monotonic() + EXPIRY_SECONDS
        # RQ reads bytes, which the checker's clients do not give.
        pool = self._dice.choice([self._node.mirror, self._node.keys]).redis.connection_pool
        options = pool.connection_kwargs | {"decode_responses": False}
        own = redis.ConnectionPool(connection_class=pool.connection_class, **options)
        try:
            client = redis.Redis(connection_pool=own)
            Queue(f"microgpu:{self._node.name}", client, serializer="json").enqueue(
                f"microgpu.{action}",
                job_id=id,
                author="chaos",
                expires_in=EXPIRY_SECONDS,
                **arguments,
            )
        except redis.RedisError as error:
            self._note(f"job {id} {arguments} may be lost: {str(error)[-80:]}")
        else:
            self._note(f"job {id} {arguments}")
            self.sent[action] += 1
        finally:
            own.disconnect()
        return id

    def _write_config(self):
        # The fixed ones first, or the pool of instances would pick those that are cut on demand.
        pools = [*FIXED_POOLS, {"resource": MIG, "devices": ["mig"]}] + [
            {"resource": name, "devices": [i for i, r in self._pools.items() if r == name], **terms}
            for name, terms in POOLS.items()
            if name in self._pools.values()
        ]
        self._note(f"config {self._pools}")
        draft = self._node.config.with_suffix(".new")
        draft.write_text(json.dumps({"version": 1, "pools": pools}))
        draft.replace(self._node.config)
