"""Redis holds data, never code: a bad job is refused with a reason, and the next one runs."""

import socket
import zlib

import pytest
from rq import Callback, Repeat, Retry
from rq.webhook import Webhook

from tests.support.waiting import wait_for

CORDON = "microgpu.cordon"


class Toucher:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_each_is_refused_and_nothing_runs(joined, cluster_redis, folder):
    queue, pickling = cluster_redis.queue("node1"), cluster_redis.queue("node1", serializer=None)
    store, trace = queue.connection, folder / "it-ran"
    listener = socket.create_server(("127.0.0.1", 0))
    webhook = Webhook(f"http://127.0.0.1:{listener.getsockname()[1]}", "failed")

    def edited(**fields):
        job = queue.enqueue(CORDON, gpu=0)
        store.hset(job.key, mapping=fields)
        return job.id

    def bare(job_id, value=None):
        if value:
            store.set(f"rq:job:{job_id}", value)
        store.rpush(queue.key, job_id)
        return job_id

    joined.stop()
    first = [
        ("is not a job of ours", queue.enqueue("os.mkdir", str(trace)).id),
        ("is not a job of ours", queue.enqueue("cordon", gpu=0).id),
        ("is not a job of ours", edited(data='["microgpu.cordon", "x", [], {"gpu": 0}]')),
        ('serializer="json"', pickling.enqueue(CORDON, gpu=Toucher(trace)).id),
        ("success_callback", queue.enqueue(CORDON, gpu=0, on_success=Callback("os.abort")).id),
        ("failure_callback", queue.enqueue(CORDON, gpu=0, on_failure=Callback("os.abort")).id),
        ("'webhooks'", queue.enqueue(CORDON, gpu=0, webhooks=[webhook]).id),
        ("retr", queue.enqueue(CORDON, gpu=0, retry=Retry(3)).id),
        ("repeat", queue.enqueue(CORDON, gpu=0, repeat=Repeat(3)).id),
        ("missing required field `gpu`", queue.enqueue(CORDON).id),
        ("unknown field `colour`", queue.enqueue(CORDON, gpu=0, colour="red").id),
        ("got `array`", queue.enqueue(CORDON, gpu=[0]).id),
        ("by its name", queue.enqueue(CORDON, 0).id),
    ]
    second_batch = [
        ("over the limit", lambda: queue.enqueue(CORDON, gpu=0, reason="x" * 10**6).id),
        ("over the limit", lambda: edited(data=zlib.compress(b" " * 10**7))),
        ("data is malformed", lambda: edited(data=b"\xff[")),
        ("data is malformed", lambda: edited(data='["microgpu.cordon", ' + "[" * 9000)),
        ("date or ttl is malformed", lambda: edited(enqueued_at="yesterday")),
        ("not an RQ job", lambda: bare("a-string", "x")),
        ("a job ID has", lambda: edited_id(store, queue)),
        ("no longer in Redis", lambda: bare("vanished")),
        ("expired in the queue", lambda: edited(enqueued_at="2020-01-01T00:00:00.000000Z")),
    ]

    def check(cases, good_gpu):
        joined.start()
        assert "is cordoned" in cluster_redis.cli("cordon", "node1", good_gpu)
        orders = joined.table("jobs")
        for reason, job_id in cases:
            assert orders[job_id]["state"] in ("refused", "expired")
            assert reason in orders[job_id]["result"]
        joined.stop()

    check(first, 1)
    failed = queue.fetch_job(first[0][1])
    assert failed.is_failed
    assert "is not a job of ours" in failed.latest_result().exc_string
    check([(reason, make()) for reason, make in second_batch], 2)

    joined.start()
    held = wait_for("the holds", lambda: joined.status()["holds"])
    assert {hold["device"] for hold in held} == {joined.uuid(1), joined.uuid(2)}
    assert joined.events("ServiceRestarted") == []
    assert not trace.exists()
    with listener, pytest.raises(BlockingIOError):
        listener.setblocking(False)
        listener.accept()


def edited_id(store, queue):
    job = queue.enqueue(CORDON, gpu=0)
    store.rename(job.key, "rq:job:a b:c")
    store.lset(queue.key, -1, "a b:c")
    return "a b:c"


def test_rqs_remote_controls_and_dependencies_do_nothing(joined, cluster_redis):
    queue = cluster_redis.queue("node1")
    queue.connection.set("rq:suspended", 1)
    joined.stop()
    first = queue.enqueue(CORDON, gpu=0)
    second = queue.enqueue(CORDON, gpu=1, depends_on=first)
    joined.start()
    wait_for("the dependent to fail", lambda: second.get_status() == "failed")
    assert first.get_status() == "finished"
    assert "depends_on is not accepted" in second.latest_result().exc_string
