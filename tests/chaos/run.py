"""One seed's run on one node, in its namespaces, whose end takes all that the run started."""

import json
import random
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from pprint import pformat

from tests.chaos import excuses, truth
from tests.chaos.admin import Admin
from tests.chaos.agreement import all_is_back
from tests.chaos.api import Api, ApiAway
from tests.chaos.calm import await_agreement
from tests.chaos.claims import Claimed
from tests.chaos.cluster_store import ClusterStore
from tests.chaos.faults import CLUSTER_FAULTS, FAULTS, Missed, hurt_free_gpu_without_redis
from tests.chaos.node import FIRST, Node
from tests.chaos.safety import Safety
from tests.chaos.silent import SilentFaults
from tests.chaos.turns import Turns
from tests.chaos.usage import Usage
from tests.chaos.withdrawal import LOOK_SECONDS, Withdrawal
from tests.chaos.workload import REPLICA, WHOLE, Workload
from tests.support.waiting import wait_for

CALM_SECONDS = 5.0
BURST = 18  # faults
BURST_SECONDS = 5.0  # they begin within this time
FAULT_SECONDS = 0.2, 4.0
LONG_SECONDS = 11.5  # the supervisor's patience is 10 s
POD_SECONDS, ORDER_SECONDS = 0.8, 2.0
SWAP_EVERY = 3  # bursts
CONFIG_SECONDS = 2.5  # until an edit has reached the kubelet
RETRY_SECONDS = 90  # the kubelet tries again once a minute, to prepare a claim or to unprepare it
SWAP, SILENT = "GPU swapped for a faulty one", "GPU gives wrong data"


class Run:
    def __init__(self, folder, seed, faults, patience, stop_on, sentinels, webhook):
        self._is_first, seed = folder.name == FIRST, f"{seed} {folder.name}"
        self._kinds = FAULTS | CLUSTER_FAULTS if self._is_first else FAULTS
        self._turns = Turns(folder.parent, self._is_first)
        self.struck, self.violations, self.ledger_seconds = Counter(), [], []
        self._seed, self._faults, self._stop_on = seed, faults, stop_on
        self._within = CALM_SECONDS * patience
        self._log = (folder / "chaos.log").open("a", buffering=1)
        self._node = Node(folder, ClusterStore(folder.parent, sentinels), webhook)
        self._api = Api(self._node)
        self._workload = Workload(Api(self._node), random.Random(f"{seed} pods"))
        self._admin = Admin(self._node, random.Random(f"{seed} orders"), self._note)
        self._safety = Safety(self._node, self._workload, self._admin, patience)
        self._withdrawal = Withdrawal(self._node, patience)
        self._silent = SilentFaults(self._node, self._admin)
        self._usage = Usage(self._node, self._workload, self._safety, patience)
        self._world, self._endings, self._too_often = None, {}, set()

    def go(self):
        """The programs outlive it, so the other node keeps its cluster Redis."""
        node = self._node
        with _repeating(node.tend, 0.2):
            node.tend()
            if node.store.has_sentinels:
                wait_for("the Sentinels", node.store.hurry_the_sentinels)
            wait_for("the agent", lambda: node.mirror.status().get("ready"), 120)
            with (
                _watching(self._safety.watch),
                _watching(self._withdrawal.watch),
                _watching(self._silent.watch),
            ):
                self._admin.cut_gpus()
                self._check("start", within=60)
                self._inject()
                if self._goes_on():
                    self._check_the_end()
        for log in (node.folder / "agent.log", node.folder.parent / "cluster.log"):
            if "Traceback" in log.read_text(errors="replace"):
                self._add([("crash", f"{log.name} has a traceback")])

    def _inject(self):
        bursts = 0
        while self.struck.total() < self._faults and self._goes_on():
            bursts += 1
            dice = random.Random(f"{self._seed} burst {bursts}")
            if bursts % SWAP_EVERY:
                self._load_the_node(dice)
            else:
                self._ask_for_a_busy_gpu()
                self._swap_a_card(dice, f"before burst {bursts}")
            with self._turns.burst():
                self._burst(dice)
            self._check(f"burst {bursts}", self._within)
            self._silent.mend()

    def _check_the_end(self):
        self._workload.clear()
        self._check("no pods", self._within)
        self._await_unprepare()
        self._admin.give_back(self._world.node)
        self._check("end", self._within, all_is_back)
        self._add(self._usage.judge())
        if self._goes_on():
            self._check_that_it_serves()

    def _await_unprepare(self):
        deadline = time.monotonic() + RETRY_SECONDS
        while Claimed.read(self._api, {}, self._node).kept and time.monotonic() < deadline:
            time.sleep(1)

    def _check_that_it_serves(self):
        pods = self._workload.ask_for_what_is_made_on_demand()
        deadline = time.monotonic() + RETRY_SECONDS
        while (waiting := sorted(pods - self._safety.ran)) and time.monotonic() < deadline:
            time.sleep(LOOK_SECONDS)
        if waiting:
            self._add([("served", f"{waiting} do not start on an empty node")])
        self._check("served", self._within)

    def _goes_on(self):
        return not any(self._stop_on is None or r in self._stop_on for r, _ in self.violations)

    def _ask_for_a_dead_gpu(self, dice):
        """Within a burst the prober or the plugin is mostly away, and few pods find room."""
        name = "GPU xid without redis"
        try:
            with hurt_free_gpu_without_redis(self._node, dice) as (resource, count):
                self._note(name)
                time.sleep(self._withdrawal.limit + 3 * LOOK_SECONDS)
                self._change_pods(partial(self._workload.try_to_get, resource, count))
                time.sleep(2 * LOOK_SECONDS)
        except Missed:
            self._note(f"missed: {name}")
        else:
            self._note(f"healed: {name}")
            self.struck[name] += 1

    def _ask_for_a_busy_gpu(self):
        """Chance seldom moves a GPU in use to another pool, and then brings a pod of that pool."""
        self._ask_for_all(WHOLE, seconds=None)
        hardware, busy = truth.hardware(self._node.sim_dir), truth.offered_units()
        if self._admin.move_to_replicas(hardware.get(u) for _, u in busy - truth.free_units()):
            time.sleep(CONFIG_SECONDS)
            self._ask_for_all(REPLICA, seconds=1)
            time.sleep(1)  # for that pod to run

    def _ask_for_all(self, resource, seconds):
        if count := sum(name == resource for name, _ in truth.free_units()):
            self._change_pods(partial(self._workload.try_to_get, resource, count, seconds))

    def _load_the_node(self, dice):
        self._ask_for_a_dead_gpu(dice)
        self._admin.give_back(self._world.node)
        self._change_pods(partial(self._workload.top_up, self._world))
        try:
            self._silent.plant(self._world, dice)
        except Missed:
            self._note(f"missed: {SILENT}")
        else:
            self.struck[SILENT] += 1

    def _swap_a_card(self, dice, stage):
        self._workload.clear()
        wait_for("the pods to end", lambda: not (self._api.pods() or truth.containers()), 180)
        self._check(stage, self._within)
        self._admin.give_back(self._world.node)
        self._note(SWAP)
        self._silent.swap(dice)
        self.struck[SWAP] += 1

    def _burst(self, dice):
        # A weighted draw, in which no fault comes twice.
        names = sorted(self._kinds, key=lambda name: dice.expovariate(self._kinds[name][0]))
        names = names[: max(0, min(BURST, self._faults - self.struck.total()))]
        with (
            _repeating(partial(self._change_pods, self._workload.step), POD_SECONDS),
            _repeating(self._admin.step, ORDER_SECONDS),
            ThreadPoolExecutor(BURST) as pool,
        ):
            landed = pool.map(self._strike, names, [random.Random(dice.random()) for _ in names])
            self.struck.update(name for name, did in zip(names, landed, strict=True) if did)
        self._node.tend()
        if self._is_first and (store := self._node.store).has_sentinels:  # they can bring it back
            wait_for("the Sentinels", lambda: store.is_settled() and store.drop_ballast(), 120)

    def _strike(self, name, dice):
        time.sleep(dice.uniform(0, BURST_SECONDS))
        seconds = LONG_SECONDS if dice.random() < 0.015 else dice.uniform(*FAULT_SECONDS)
        try:
            with contextmanager(self._kinds[name][1])(self._node, dice):
                self._note(name)
                time.sleep(seconds)
        except Missed:
            self._note(f"missed: {name}")
            return False
        self._note(f"healed: {name}")
        return True

    def _change_pods(self, change):
        try:
            change()
        except ApiAway as error:
            self._note(f"the API server is away: {error}")

    def _check(self, stage, within, *more):
        began, node = time.monotonic(), self._node
        outcome = await_agreement(node, self._api, within, *more)
        found = [*self._safety.judge(outcome.pods), *self._withdrawal.judge(), *outcome.violations]
        if outcome.world:
            found += self._silent.judge(outcome.world)
        found += self._newly_over_a_ceiling()
        self._world = world = outcome.world or self._world
        if stage != "start":
            self.ledger_seconds.append(outcome.ledger_seconds)
        self._forget_excuses(world)
        self._usage.note(outcome.pods)
        self._say(
            f"{stage}: {self.struck.total()} faults, {len(self._safety.ran)} pods have run; "
            f"checked in {time.monotonic() - began:.1f} s, the ledger {outcome.ledger_seconds:.1f}"
        )
        self._add(found)
        if found:
            evidence = node.folder / stage.replace(" ", "-")
            evidence.mkdir()
            (evidence / "world.txt").write_text(pformat(world._asdict(), width=160))
            for path in [*node.state_dir.glob("*.json"), node.state_dir / "redis.log"]:
                shutil.copy(path, evidence)

    def _add(self, violations):
        for rule, text in violations:
            self._say(f"VIOLATION of {rule!r}: {text}")
        self.violations += violations

    def _occasions(self):
        return {
            excuses.RESTARTS: len(self._node.kubelet_stops),
            excuses.FORCED: len(self._workload.forced),
            excuses.SWAPS: self.struck[SWAP],
            excuses.FAULTY_CARDS: self.struck[SWAP] + self.struck[SILENT],
        }

    def _excused(self):
        return self._safety.excused + self._silent.excused

    def _newly_over_a_ceiling(self):
        over = excuses.over_their_ceilings(self._excused(), self._occasions())
        new = over.keys() - self._too_often
        self._too_often |= new
        return [over[excuse] for excuse in sorted(new)]

    def _forget_excuses(self, world):
        jobs, health = world.node.jobs, world.node.health
        self._endings |= {id: job["state"] for id, job in jobs.items() if job["finished"]}
        self._admin.forget_ended(jobs)
        sick = (id for id in world.hardware if health.get(id, {}).get("state") != "healthy")
        self._node.hurt_gpus &= {world.hardware[id] for id in sick}

    def _note(self, text):
        self._log.write(f"{datetime.now():%H:%M:%S.%f} {text}\n")

    def _say(self, text):
        self._note(text)
        print(f"seed {self._seed}, {text}", flush=True)

    def report(self):
        return {
            "faults": self.struck,
            "pods": {
                "created": self._workload.created,
                "ran": len(self._safety.ran),
                "evicted by a job": self._safety.evicted,
            },
            "pods that ran": Counter(name.rpartition("-")[0] for name in self._safety.ran),
            "jobs sent": {**self._admin.sent, "config change": self._admin.config_changes},
            "jobs seen to end": Counter(self._endings.values()),
            "fatal XIDs that outlasted the limit": self._withdrawal.judged,
            "cards that gave wrong data": self._silent.outcomes,
            "devices seen under test": Counter(id[:3] for id in self._safety.tested),
            "GPU-seconds": self._usage.totals,
            "failovers": {"of the cluster Redis": self._is_first * self._node.store.failovers()},
            "excused": self._excused(),
            "occasions": self._occasions(),
            "ledger_seconds": self.ledger_seconds,
            "longest_overlap": self._safety.longest_overlap,
            "violations": self.violations,
        }


@contextmanager
def _watching(work):
    """Run `work(stop)` on a thread, whose failure fails the run."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work, stop)
        try:
            yield
        finally:
            stop.set()
            future.result(60)


def _repeating(step, seconds):
    def work(stop):
        while not stop.wait(seconds):
            step()

    return _watching(work)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    run = Run(folder, **json.loads(sys.argv[2]))
    run.go()
    (folder / "report.json").write_text(json.dumps(run.report()))
