"""Servers that ask for TLS and credentials, and give only the rights that the manual lists."""

import base64
import json
import re
import time
from datetime import UTC, datetime

import pytest
import trustme
from cryptography.hazmat.primitives import serialization as pem
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
)

from tests.faults.rig import MANUAL, ask, command, documented_redis_user, wait_for_metric
from tests.support import eventually
from worker.sandbox.process import HOST, free_port
from worker.sandbox.servers import Kafka, Redis

SECRET = "open-sesame-4711"
JAAS = "org.apache.kafka.common.security"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secrets"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca")
    for name, encryption in [
        ("server", pem.NoEncryption()),
        ("worker", pem.BestAvailableEncryption(SECRET.encode())),
    ]:
        issued = authority.issue_cert(HOST, common_name=name)
        key = pem.load_pem_private_key(issued.private_key_pem.bytes(), None)
        key = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption)
        (folder / f"{name}.key").write_bytes(key)
        (folder / f"{name}.crt").write_bytes(certificate := issued.cert_chain_pems[0].bytes())
        (folder / name).write_bytes(key + certificate)
    (folder / "password").write_text(f"{SECRET}\n")
    claims = [{"alg": "none"}, {"sub": "worker", "iat": int(time.time()), "exp": int(time.time()) + 3600}]
    parts = (base64.urlsafe_b64encode(json.dumps(each).encode()).decode().rstrip("=") for each in claims)
    (folder / "token").write_text("{}.{}.\n".format(*parts))
    return folder


@pytest.fixture(scope="module")
def kafka(files):
    scram = ("SCRAM-SHA-256", "SCRAM-SHA-512")
    logins = {
        "PLAIN": f'plain.PlainLoginModule required user_worker="{SECRET}"',
        "OAUTHBEARER": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker"',
        **dict.fromkeys(scram, "scram.ScramLoginModule required"),
    }
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": files / "server",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": files / "ca",
        "ssl.principal.mapping.rules": "RULE:.*CN=([^,]*).*/$1/",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": ",".join(logins),
        **{
            f"listener.name.sasl.{name.lower()}.sasl.jaas.config": f"{JAAS}.{how};"
            for name, how in logins.items()
        },
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    users = [word for name in scram for word in ("--add-scram", f"{name}=[name=worker,password={SECRET}]")]
    with Kafka(properties, {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL"}, users) as server:
        yield server


def ways_in(kafka, files):
    tls = {"kafka_security_protocol": "SSL", "kafka_ssl_ca": files / "ca"}
    sasl = tls | {"kafka": kafka.addresses["SASL"], "kafka_security_protocol": "SASL_SSL"}
    login = {"kafka_sasl_username": "worker", "kafka_sasl_password_file": files / "password"}
    certificate = {"kafka_ssl_cert": files / "worker.crt", "kafka_ssl_key": files / "worker.key"}
    return {
        "TLS": tls | {"kafka": kafka.addresses["TLS"]},
        "mutual TLS": tls
        | certificate
        | {"kafka": kafka.addresses["MUTUAL"], "kafka_ssl_key_password_file": files / "password"},
        **{
            name: sasl | login | {"kafka_sasl_mechanism": name}
            for name in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
        },
        "OAUTHBEARER": sasl
        | {"kafka_sasl_mechanism": "OAUTHBEARER", "kafka_oauth_token_file": files / "token"}
        | {"kafka_option": "sasl.oauthbearer.extensions=logicalCluster=lkc-1,identityPoolId=pool-1"},
    }


def grant_documented_rights(site, but=None):
    acls = []
    for right, kind, name in re.findall(r"^\| (\w+) \| (topic|group) \| `bandit(.*?)`", MANUAL, re.MULTILINE):
        if name == but:
            continue
        pattern = ACLResourcePatternType["PREFIXED" if name.endswith("*") else "LITERAL"]
        resource = ResourcePattern(
            ResourceType[kind.upper()], site.settings.namespace + name.rstrip("*"), pattern
        )
        operation = ACLOperation[re.sub(r"\B(?=[A-Z])", "_", right).upper()]
        acls.append(ACL("User:worker", "*", operation, ACLPermissionType.ALLOW, resource))
    assert len(site.admin.create_acls(acls)["succeeded"]) == len(acls)


def test_each_way_into_kafka_serves_with_the_documented_rights(make_feed, kafka, files):
    """One test, so that one broker is started however the tests are dealt out."""
    feed = make_feed(
        kafka.address, topics=["impressions", "rewards", "requests", "decisions", "dead-letters"]
    )
    site, secrets = feed.site, [SECRET, (files / "token").read_text().strip()]
    site.create_topic("experiments", 1, {"cleanup.policy": "compact"})
    grant_documented_rights(site)
    for name, options in ways_in(kafka, files).items():
        worker = site.serve(log_level="debug", **options)
        site.send("rewards", b"rubbish")
        feed.events += 1
        feed.send(200)
        feed.check(worker)
        ask(site, name)
        wait_for_metric(worker, "kafka_up", 1)
        shown = worker.metrics().text + worker.call("GET", "/v1/status").text
        assert worker.stop() == 0
        assert not [secret for secret in secrets if secret in worker.log + shown], name
        assert "Authorization" not in worker.log
    assert len(site.run("dead-letters", "--json", **options).stdout.splitlines()) == 6
    site.run("check", **options)


@pytest.mark.slow
def test_without_rights_on_the_experiments_topic_all_else_works(make_feed, kafka, files):
    feed = make_feed(
        kafka.address, topics=["impressions", "rewards", "requests", "decisions", "dead-letters"]
    )
    site, options = feed.site, ways_in(kafka, files)["PLAIN"]
    site.create_topic("experiments", 1, {"cleanup.policy": "compact"})
    grant_documented_rights(site, but=".experiments")
    worker = site.serve(**options)
    feed.send(200)
    feed.check(worker)
    assert worker.metrics().total("bandit_experiments_at_risk", reason="refused") == 1
    assert "could not copy it to Kafka" in site.run("pause", "home", "a", **options).stderr
    found = site.run("check", check=False, listen=f"{HOST}:{free_port()}", **options).stdout
    assert re.search("MEND .* READ and WRITE on the topic .*experiments.* can be lost with Redis", found)

    grant_documented_rights(site)
    eventually(lambda: worker.metrics().total("bandit_experiments_at_risk"), 0)
    assert b'["home","paused","a"]' in {record.key for record in site.read("experiments")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "change", "cause"),
    [
        ("TLS", {"kafka_ssl_ca": "other-ca"}, "certificate verify failed"),
        ("SCRAM-SHA-512", {"kafka_sasl_password_file": "token"}, "a wrong password|Authentication failed"),
        ("mutual TLS", {"kafka_ssl_key_password_file": "token"}, "the key's password"),
        ("PLAIN", {}, "TopicAuthorizationFailed"),
    ],
)
def test_the_log_says_why_kafka_cannot_be_used(make_site, kafka, files, way, change, cause):
    options = ways_in(kafka, files)[way] | {name: files / file for name, file in change.items()}
    worker = make_site(kafka.address).serve(wait=False, **options)
    eventually(lambda: re.search(cause, worker.log))
    assert SECRET not in worker.log
    assert "Traceback" not in worker.log


def test_redis_over_tls_serves_the_worker_and_each_command_with_the_documented_rights(
    make_feed, own, files, tmp_path
):
    port = free_port()
    keys = f"tls-cert-file {files}/server.crt\ntls-key-file {files}/server.key\ntls-ca-cert-file {files}/ca"
    redis = own(Redis(config=f"tls-port {port}\n{keys}"))
    feed = make_feed(redis=redis.url)
    site = feed.site
    command(redis, "ACL", "SETUSER", *documented_redis_user(site.settings.namespace, SECRET))
    query = f"ssl_ca_certs={files}/ca&ssl_certfile={files}/server.crt&ssl_keyfile={files}/server.key"
    (tmp_path / "url").write_text(f"rediss://worker@{HOST}:{port}?{query}")
    secured = {"redis": None, "redis_file": tmp_path / "url", "redis_password_file": files / "password"}
    worker = site.serve(log_level="debug", **secured)
    worker.select("spare", arms=["a"])
    site.send("rewards", {"experiment": "spare", "arm": "a", "reward": 5})
    feed.events += 1
    feed.send()
    feed.check(worker)

    (tmp_path / "spare.toml").write_text(
        '[experiments.spare]\narms = ["a"]\nreward_range = [0, 5]\nhalf_life = "1d"'
    )
    span = [datetime.fromtimestamp(time.time() + hours * 3600, UTC).isoformat() for hours in (-2, 2)]
    said = ""
    for words in [
        ["check"],
        ["apply", tmp_path / "spare.toml"],
        ["dead-letters", "--retry"],
        ["pause", "home", "a"],
        ["cut", "spare", "--from", span[0], "--to", span[1], "--yes"],
        ["stats", "spare"],
        ["export", tmp_path / "store"],
        ["import", tmp_path / "store", "--replace"],
    ]:
        done = site.run(*words, **secured, listen=f"{HOST}:{free_port()}")
        said += done.stdout + done.stderr
    worker.call("DELETE", "/v1/experiments/spare", purge="true")
    feed.send()
    feed.check(worker)
    # The client library introduces itself, and does not mind a refusal.
    refused = {entry[entry.index("object") + 1] for entry in command(redis, "ACL", "LOG", 128)}
    assert refused <= {"client|setinfo"}

    command(redis, "ACL", "SETUSER", "worker", "resetpass", ">another")
    command(redis, "CLIENT", "KILL", "USER", "worker")
    eventually(lambda: "invalid username-password" in site.run("stats", check=False, **secured).stderr)
    wait_for_metric(worker, "ingest_blocked", 1)
    assert SECRET not in said + worker.log + worker.metrics().text
