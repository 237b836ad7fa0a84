"""Two workers of one thread each, on this machine."""

import logging
import os
from contextlib import contextmanager

from distributed import Client, LocalCluster, WorkerPlugin

WORKERS = 2


@contextmanager
def two_workers(memory_limit=None):
    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster) as client:
        yield client


class _Fuse(WorkerPlugin):
    """Ends one process without warning, once it has finished some tasks."""

    def __init__(self, pid, tasks):
        self.pid, self.tasks = pid, tasks

    def transition(self, key, start, finish, **_):
        self.tasks -= start == "executing"
        if self.tasks <= 0 and os.getpid() == self.pid:
            os._exit(1)


@contextmanager
def losing_a_worker(client, after_tasks):
    """Its results go with it. Its nanny then starts another."""
    victim = min(client.run(os.getpid).values())
    client.register_plugin(_Fuse(victim, after_tasks), name="fuse")
    yield
    client.wait_for_workers(WORKERS)
    if victim in client.run(os.getpid).values():
        raise AssertionError("the work was over before the worker was killed")
    client.unregister_worker_plugin("fuse")
