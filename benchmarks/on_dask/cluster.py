"""Two workers of one thread each, on this machine."""

import logging
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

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
    """Ends, without warning, the first worker to finish some tasks. That one takes the token."""

    def __init__(self, token, tasks):
        self.token, self.tasks = token, tasks

    def transition(self, key, start, finish, **_):
        self.tasks -= start == "executing"
        if self.tasks <= 0:
            with suppress(FileNotFoundError):
                self.token.unlink()
                os._exit(1)


@contextmanager
def losing_a_worker(client, after_tasks):
    """Its results go with it. Its nanny then starts another."""
    with TemporaryDirectory() as folder:
        token = Path(folder, "token")
        token.touch()
        client.register_plugin(_Fuse(token, after_tasks), name="fuse")
        yield
        if token.exists():
            raise AssertionError("the work was over before a worker was killed")
    client.wait_for_workers(WORKERS)
