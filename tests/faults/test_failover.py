"""Sentinel, Cluster and Valkey. The worker has only the rights that the manual gives."""

import pytest

from tests.faults.harms import OUTAGES, emptied
from tests.faults.rig import Feed, command, documented_redis_user, wait_for_metric
from tests.support import eventually
from worker.sandbox.process import HOST, free_port
from worker.sandbox.programs import find_program
from worker.sandbox.servers import Redis

PASSWORD = "sesame"
QUICK_SYNC = "repl-diskless-sync-delay 0"


def admit(site, servers, on_cluster=False):
    user = documented_redis_user(site.settings.namespace, PASSWORD, on_cluster)
    for server in servers:
        command(server, "ACL", "SETUSER", *user)


def fail_over_losing_writes(feed, worker, primary, replica):
    eventually(lambda: command(replica, "INFO", "replication")["master_link_status"], "up")
    feed.send()
    feed.check(worker)
    replica.freeze()
    command(primary, "CLIENT", "KILL", "TYPE", "replica")
    for name in feed.experiments:
        worker.declare(name, "ab")
        worker.call("POST", f"/v1/experiments/{name}/arms/a/pause")
    feed.send()
    feed.check(worker)
    with feed.flowing():
        primary.kill()
        assert {worker.select(name)["arm"] for name in feed.experiments} == {"b"}
        replica.thaw()
        eventually(lambda: "Redis lost a change" in worker.log, timeout=90)
    feed.check(worker)
    newcomer = feed.site.serve(roles="select")
    assert {newcomer.select(name)["arm"] for name in feed.experiments for _ in range(5)} == {"b"}


def test_a_sentinel_failover_that_loses_the_newest_writes(make_feed, own):
    primary = own(Redis(config=QUICK_SYNC))
    replica = own(Redis(config=f"replicaof {HOST} {primary.port}"))
    eventually(lambda: command(primary, "INFO", "replication")["connected_slaves"])
    watch = f"sentinel monitor ads {HOST} {primary.port} 1\nsentinel down-after-milliseconds ads 2000"
    sentinel = Redis(
        "--sentinel", config=f"{watch}\nsentinel failover-timeout ads 3000\nrequirepass watchword"
    )
    sentinel.ready = "+slave"
    own(sentinel)
    url = f"redis+sentinel://worker:{PASSWORD}@{HOST}:{sentinel.port}/ads"
    feed = make_feed(redis=url, redis_sentinel_password="watchword")
    admit(feed.site, [primary, replica])
    worker = feed.site.serve()
    fail_over_losing_writes(feed, worker, primary, replica)
    sentinel.kill()
    command(replica, "CLIENT", "KILL", "USER", "worker")
    wait_for_metric(worker, "redis_up", 0)
    assert PASSWORD not in worker.log
    assert "watchword" not in worker.log


def start_cluster(own):
    """Three primaries, and a replica of the last."""
    buses = [free_port() for _ in range(4)]
    config = (
        f"{QUICK_SYNC}\ncluster-enabled yes\ncluster-node-timeout 3000\ncluster-replica-validity-factor 0"
    )
    nodes = [own(Redis(config=f"{config}\ncluster-port {bus}")) for bus in buses]
    for number, node in enumerate(nodes[:3]):
        command(node, "CLUSTER", "ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
        command(node, "CLUSTER", "SET-CONFIG-EPOCH", number + 1)
    for node in nodes:
        for other, bus in zip(nodes, buses, strict=True):
            command(node, "CLUSTER", "MEET", HOST, other.port, bus)
    primary = command(nodes[2], "CLUSTER", "MYID")
    eventually(lambda: primary in command(nodes[3], "CLUSTER", "NODES"))
    command(nodes[3], "CLUSTER", "REPLICATE", primary)
    for node in nodes:
        eventually(lambda node=node: "cluster_state:ok" in command(node, "CLUSTER", "INFO"))
        eventually(lambda node=node: f"slave {primary}" in command(node, "CLUSTER", "NODES"))
    return nodes


def test_a_cluster_spreads_the_experiments_and_outlives_a_node(make_feed, own, tmp_path):
    nodes = start_cluster(own)
    site = make_feed(redis=f"redis://worker:{PASSWORD}@{HOST}:{nodes[0].port}").site
    admit(site, nodes, on_cluster=True)
    feed, worker = Feed(site, [f"slot-{number}" for number in range(12)]), site.serve()
    fail_over_losing_writes(feed, worker, *nodes[2:])
    assert all(command(node, "KEYS", "*:impressions:*") for node in (*nodes[:2], nodes[3]))
    emptied(nodes[1])()
    feed.check(worker)
    site.run("export", tmp_path / "store")
    site.run("import", tmp_path / "store", "--replace")
    feed.send()
    feed.check(worker)


@pytest.mark.slow
def test_valkey_counts_exactly_through_the_same_faults(make_feed, own):
    valkey = own(Redis(program=find_program("valkey-server")))
    assert valkey.version.startswith("Valkey")
    feed = make_feed(redis=valkey.url)
    worker = feed.site.serve()
    with feed.flowing():
        for outage in OUTAGES:
            feed.wait_for_progress()
            mend = outage(valkey)
            wait_for_metric(worker, "ingest_blocked", 1)
            mend()
            wait_for_metric(worker, "ingest_blocked", 0)
        emptied(valkey)()
    feed.check(worker)
