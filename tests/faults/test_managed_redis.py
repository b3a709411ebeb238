"""Redis as providers run it: behind one address, with figures left out, with changing passwords, or old."""

import math
import os

from redis import Redis as Client

from tests.faults.proxy import Proxy
from tests.faults.rig import command, metric, wait_for_metric
from tests.support import eventually
from worker.sandbox.options import CLI, environment
from worker.sandbox.process import HOST, Process, free_port
from worker.sandbox.programs import from_conda_forge
from worker.sandbox.servers import Redis


def count_one_more(site, worker, total):
    site.send("impressions", {"experiment": "home", "arm": "a"})
    eventually(lambda: worker.counts("home")["a"][0], total, timeout=30, ignoring=[KeyError])


def test_a_failover_behind_one_address_is_followed_by_writers_and_readers(make_site, own):
    old = own(Redis(config="repl-diskless-sync-delay 0"))
    new, address = own(Redis(config=f"replicaof {HOST} {old.port}")), own(Proxy(old.port))
    site = make_site(redis=f"redis://{HOST}:{address.port}")
    worker = site.serve()
    count_one_more(site, worker, 1)
    eventually(lambda: command(new, "DBSIZE"))
    command(new, "REPLICAOF", "NO", "ONE")
    # The old primary keeps its connections, and never catches up: what still reads there sees nothing new.
    command(old, "CONFIG", "SET", "masterauth", "wrong")
    command(old, "REPLICAOF", HOST, new.port)
    assert "MEND  Redis refuses writes" in site.run("check", check=False).stdout
    address.target = new.port
    count_one_more(site, worker, 2)
    eventually(lambda: worker.declare("home", "ab"))
    wait_for_metric(worker, "ingest_blocked", 0)
    assert metric(worker, "process_restarts_total") == 0


def test_a_sick_primary_is_left_for_the_one_that_has_taken_its_address(make_site, own):
    old, new = own(Redis()), own(Redis())
    address = own(Proxy(old.port))
    site = make_site(redis=f"redis://{HOST}:{address.port}")
    worker = site.serve()
    worker.declare("home", "a")
    command(old, "CONFIG", "SET", "min-replicas-to-write", 1)
    address.target = new.port
    site.send("impressions", {"experiment": "home", "arm": "a"})
    eventually(lambda: command(new, "KEYS", "*:impressions:*"), timeout=30)
    count_one_more(site, worker, 2)


def test_a_cluster_whose_nodes_all_move_is_found_again_by_its_name(make_site, own):
    node = own(Redis(config=f"cluster-enabled yes\ncluster-port {free_port()}"))
    command(node, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    eventually(lambda: "cluster_state:ok" in command(node, "CLUSTER", "INFO"))
    name = own(Proxy(node.port))
    site = make_site(redis=f"redis://{HOST}:{name.port}", shards=2)
    worker = site.serve()
    count_one_more(site, worker, 1)
    site.run("check")
    node.kill()
    name.target = free_port()
    node.command = [*node.command, "--port", name.target]
    node.start()
    count_one_more(site, worker, 2)

    name.close()  # the nodes that it knows are enough, too
    node.start()
    count_one_more(site, worker, 3)
    assert metric(worker, "process_restarts_total") == 0


def test_a_redis_that_hides_its_memory_serves_all_the_same(make_site, own, redis):
    proxy = own(Proxy(redis.port))
    proxy.rewrite = lambda request: request.replace(b"\r\nmemory\r\n", b"\r\nhidden\r\n")
    site = make_site(redis=f"redis://{HOST}:{proxy.port}")
    worker = site.serve()
    count_one_more(site, worker, 1)
    eventually(lambda: metric(worker, "kafka_up"), 1, timeout=20)
    eventually(lambda: math.isnan(metric(worker, "redis_memory_used_bytes")))
    assert worker.call("GET", "/v1/status").json()["kafka_up"]
    assert "Waiting for Kafka" not in worker.log
    assert "Traceback" not in worker.log
    found = site.run("check").stdout
    assert "does not say whether it evicts keys" in found
    assert "evicts no keys" not in found


def test_a_password_that_is_replaced_in_its_file_is_used_without_a_restart(make_site, own, tmp_path):
    redis, file = own(Redis(config="requirepass first")), tmp_path / "password"
    file.write_text("first")
    site = make_site(redis=redis.url, redis_password_file=file)
    worker = site.serve()
    count_one_more(site, worker, 1)
    file.write_text("second")
    with Client(HOST, redis.port, password="first") as client:
        client.config_set("requirepass", "second")
        client.client_kill_filter(_type="normal")
    count_one_more(site, worker, 2)


def test_redis_6_is_named_and_the_sandbox_fetches_a_newer_one(make_site, own):
    folder = from_conda_forge("redis-server 6.*")
    site = make_site(redis=own(Redis(program=folder / "redis-server")).url)
    for name in ("check", "serve", "stats"):
        done = site.run(name, check=False, listen=f"{HOST}:{free_port()}", timeout=30)
        assert done.returncode
        assert "is version 6." in done.stdout + done.stderr
        assert "password" not in done.stdout + done.stderr

    env = environment({}) | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    sandbox = own(Process("The sandbox", [*CLI, "sandbox"], ready="BANDIT_REDIS=", env=env))
    url = eventually(lambda: sandbox.log.partition("BANDIT_REDIS=")[2].partition("\n")[0])
    with Client.from_url(url) as client:
        assert int(client.info()["redis_version"].partition(".")[0]) >= 7
    sandbox.stop()
