"""The reporter's loop, and its routes."""

import json
import threading
import time

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from common import VERSION
from common.config.settings import Settings
from common.errors import UserError
from common.kube.api import find_api_server
from common.model.status import NodeStatus
from common.process.service import Service
from common.store import keys
from common.store.connection import StoreUnavailable, cluster_server
from services.reporter.couriers import Counts, Courier, MigLabel, Mirror
from services.reporter.kubernetes_events import KubernetesEvents
from services.reporter.metrics import METRIC_KEYS, NodeMetrics
from services.reporter.node_condition import NodeCondition
from services.reporter.summary import INPUT_KEYS, summarise
from services.reporter.web import Reply, WebServer


def check(settings: Settings) -> None:
    WebServer(settings, {}).server_close()


def run(service: Service) -> None:
    reporter = Reporter(service)
    routes = {"/health": reporter.health, "/ready": reporter.ready, "/metrics": reporter.metrics}
    server = WebServer(service.settings, routes)
    threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()
    service.loop(
        reporter.step,
        follow=[*INPUT_KEYS, *METRIC_KEYS, keys.JOBS, keys.EVENTS, keys.PARTITIONS, keys.LABELS],
    )


def _json(ok: bool, body: object) -> Reply:
    return Reply(200 if ok else 503, "application/json", json.dumps(body).encode() + b"\n")


class Reporter:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._latest = NodeMetrics(NodeStatus(False, ("the agent is starting",)), None)
        # Each on a thread of its own, so that a slow outside costs the node nothing.
        self._couriers: list[Courier] = []
        settings = service.settings
        if cluster := cluster_server(settings):
            self._couriers.append(Courier(service, "mirror", Mirror(service.store, cluster).copy))
        if api := find_api_server(settings):
            self._couriers.append(Courier(service, "events", KubernetesEvents(service, api).send))
            self._couriers.append(Courier(service, "MIG label", MigLabel(service, api).follow))
            self._couriers.append(Courier(service, "condition", NodeCondition(service, api).follow))
            if settings.warn_scheduler:
                self._couriers.append(Courier(service, "counts", Counts(service, api).follow))

    def step(self) -> None:
        store = self._service.store
        try:
            view = store.read(*INPUT_KEYS, *METRIC_KEYS)
            status = summarise(view, time.monotonic(), VERSION)
            store.publish(keys.STATUS.holding(status))
            store.beat()
        except (StoreUnavailable, UserError) as error:
            self._latest = NodeMetrics(NodeStatus(False, (str(error),)), None)
            raise
        self._latest = NodeMetrics(status, view)
        for courier in self._couriers:
            courier.nudge()

    def health(self) -> Reply:
        """Only a stuck supervisor fails this: a restart of the pod would mend nothing else."""
        alive = not self._service.pulse.supervisor_is_silent
        return _json(alive, {"alive": alive})

    def ready(self) -> Reply:
        status = self._latest.status
        body = {"ready": status.ready, "problems": status.problems, "warnings": status.warnings}
        return _json(status.ready, body)

    def metrics(self) -> Reply:
        return Reply(200, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(self._latest))
