"""What must hold at every moment. It is watched throughout, and judged after each burst."""

import itertools
import math
import threading
import time
from collections import Counter, defaultdict

import psutil

from tests.chaos import excuses, truth
from tests.chaos.claims import HAMI
from tests.chaos.gpus import SHARED_GPU
from tests.chaos.runtime_log import cancelled_starts
from tests.chaos.workload import EXCLUSIVE, HAMI_PODS_A_GPU, WHOLE
from tests.support.agent import is_running
from tests.support.kubelet_log import denials, graces

LOOK_SECONDS = 0.1
FORCED_SECONDS = 2.0  # that the kubelet lets a container live after a forced delete
LIST_SECONDS = 0.5  # for a plugin that is up to give a new kubelet its list
STOP_SECONDS = 2.0  # for a kubelet to stop


class Safety:
    def __init__(self, node, workload, admin, patience):
        self._list_seconds = LIST_SECONDS * patience
        self._forced_seconds = FORCED_SECONDS * patience
        self._stop_seconds = STOP_SECONDS * patience
        self.ran, self.evicted, self.excused, self.longest_overlap = set(), 0, Counter(), 0.0
        self.tested = set()  # the devices on which a diagnosis was seen at work
        self.gpu_seconds = 0.0  # of whole GPUs in running containers
        self._node, self._workload, self._admin = node, workload, admin
        self._running, self._gpus_of = set(), defaultdict(set)
        self._suspicions, self._ended, self._lock = {}, {}, threading.Lock()
        self._deleted_for_a_job = set()  # a pod's grace may outlast the job
        self._seen_at = 0.0
        self._plugin = self._prober = None

    def watch(self, stop):
        was_up, looked_at = False, time.time()
        while not stop.wait(LOOK_SECONDS):
            with self._lock:
                self._look()
            began, is_up = time.time(), self._plugin_is_up()
            if not (was_up and is_up):  # spans, since a busy machine leaves gaps between looks
                self._node.outages["plugin"].append((looked_at, time.time()))
            if not self._prober_went_on():
                self._node.outages["prober"].append((looked_at, time.time()))
            was_up, looked_at = is_up, began

    def _look(self):
        now = time.time()
        tested = truth.under_test(self._node.state_dir, self._node.sim_dir)
        devices, running = truth.hardware(self._node.sim_dir), truth.containers()
        self.tested |= tested
        for one in running - self._running:  # a pod has its other containers' devices too
            kept = {grant.unit for grant in truth.checkpointed() if grant.uid == one.uid}
            self._gpus_of[one.pod] |= {devices[id] for id in (one.devices | kept) & devices.keys()}
        steady = running & self._running  # these ran all the while that the hardware was read
        for one in steady:
            if one.resource == WHOLE:
                self.gpu_seconds += len(one.devices) * (now - self._seen_at)
            if one.devices - devices.keys():
                self._suspect("destroyed", one)
            if one.devices & tested:
                self._suspect("tested", one)
        for one, other in itertools.combinations(sorted(steady), 2):
            may_share = one.resource == other.resource and one.resource not in EXCLUSIVE
            both = one.devices & other.devices
            if one.resource == HAMI:
                may_share &= all(devices.get(id) == SHARED_GPU for id in both)
            if both and not may_share:
                self._suspect("shared", one, other)
        of_hami = sorted(one for one in steady if one.resource == HAMI)
        for some in itertools.combinations(of_hami, HAMI_PODS_A_GPU + 1):
            if frozenset.intersection(*(one.devices for one in some)):
                self._suspect("overfull", *some)
        self._ended |= {one: self._seen_at for one in self._running - running if one.lasting}
        self._running, self._seen_at = running, now
        self.ran |= {one.pod for one in running}

    def _suspect(self, rule, *containers):
        now = time.time()  # as in the kubelet's log
        self._suspicions.setdefault((rule, containers), [now, now])[1] = now

    def _plugin_is_up(self):
        """A plugin counts from the moment at which it first listens."""
        try:
            if not (self._plugin and self._plugin.is_running()):
                found = self._node.process("plugin")
                sockets = found.net_connections("unix") if found else ()
                listens = any("device-plugins" in socket.laddr for socket in sockets)
                self._plugin = found if listens else None
                return False
            return self._plugin.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False

    def _prober_went_on(self):
        """Whether it is the process of the last look. A freeze notes its own span."""
        if self._prober and is_running(self._prober):
            return True
        self._prober = self._node.process("prober")
        return False

    def judge(self, pods):
        with self._lock:
            suspicions, ended = self._suspicions, self._ended
            self._suspicions, self._ended = {}, {}
        log = self._node.folder / "k/log/kubelet.log"
        denied, told_to_end = denials(log), graces(log)
        for (rule, containers), (first, last) in suspicions.items():
            names = {one.pod for one in containers}
            forced = [(one.pod, one.name) for one in containers if one.pod in self._workload.forced]
            # A busy kubelet hands the device on at once, but begins the old container's grace late.
            began = [told_to_end.get(one, first) for one in forced if rule == "shared"]
            if forced and last - max([first, *began]) <= self._forced_seconds:
                self.longest_overlap = max(self.longest_overlap, last - first + LOOK_SECONDS)
                self.excused[excuses.AFTER_FORCE.format(rule)] += 1
            elif names & denied.keys():  # that pod's death is judged below
                self.excused[excuses.AFTER_REFUSAL.format(rule)] += 1
            else:
                yield rule, f"for {last - first + LOOK_SECONDS:.1f} s: {containers}"
        unborn = self._ended_by_a_cancelled_start(ended, denied)
        self.excused.update(excuses.START_CANCELLED for _ in {c.pod for c in unborn})
        died = {one.pod for one in ended.keys() - unborn} - self._workload.deleted
        deleted = {name for name, pod in pods.items() if "deletionTimestamp" in pod["metadata"]}
        self._deleted_for_a_job.update(filter(self._is_in_the_way, deleted | (died - pods.keys())))
        for name in died:
            if self._was_evicted(name, denied, told_to_end):
                self.evicted += 1
            elif name in denied and (excuse := self._excuse_for(name, denied[name])):
                self.excused[excuse] += 1
            else:
                why = denied.get(name, "no one asked for that")
                yield "killed", f"{name} was running and died: {why}"

    def _ended_by_a_cancelled_start(self, ended, denied):
        starts = cancelled_starts(self._node.folder / "k/log/containerd.log")
        cancelled = {
            container: at
            for container, (began, at) in starts.items()
            if any(began - self._stop_seconds <= stop <= at for stop in self._node.kubelet_stops)
        }
        unborn = {c for c, seen in ended.items() if seen < cancelled.get((c.pod, c.name), 0)}
        # Our pods never restart, so a main container that fails to start ends its sidecar.
        sidecars = {
            one
            for one, seen in ended.items()
            if one.name == "sidecar"
            and one.pod not in denied
            and seen >= cancelled.get((one.pod, "main"), math.inf) - self._stop_seconds
        }
        return unborn | sidecars

    def _is_in_the_way(self, name):
        return self._gpus_of[name] & set(self._admin.evicting.values())

    def _was_evicted(self, name, denied, told_to_end):
        told = min((at for (pod, _), at in told_to_end.items() if pod == name), default=math.inf)
        was_refused_first = name in denied and denied[name].at <= told
        return name in self._deleted_for_a_job and not was_refused_first

    def _excuse_for(self, name, denial):
        start, verdict, list_came, had_list = denial
        until = max(verdict, start + self._list_seconds)
        was_down = any(a <= until and start <= b for a, b in self._node.outages["plugin"])
        if not had_list and was_down:
            return excuses.PLUGIN_DOWN
        if not had_list and min(verdict, list_came) - start <= self._list_seconds:
            return excuses.LIST_NOT_DUE
        if had_list and self._gpus_of[name] & self._node.hurt_gpus:
            return excuses.GPU_FAULTY
        return None
