"""An authority made by a bare `openssl req -x509` names no key usage, so Python 3.13 would refuse it."""

import os
import subprocess
import sys

from tests.support import eventually
from worker.sandbox.process import HOST, free_port
from worker.sandbox.servers import Kafka, Redis

# Gives an older Python the default of 3.13.
STRICT = """
import ssl

def strict(*args, create=ssl.create_default_context, **options):
    context = create(*args, **options)
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context

ssl.create_default_context = strict
"""


def test_both_servers_are_trusted_by_such_an_authority_and_by_no_other(make_site, own, tmp_path, monkeypatch):
    new_key = "-newkey rsa:2048 -nodes"
    for words in (
        f"req -x509 {new_key} -keyout ca.key -out ca -subj /CN=authority",
        f"req -x509 {new_key} -keyout other.key -out other -subj /CN=other",
        f"req {new_key} -keyout key -out request -subj /CN=server -addext subjectAltName=IP:{HOST}",
        "x509 -req -in request -CA ca -CAkey ca.key -copy_extensions copy -out certificate",
    ):
        subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    (store := tmp_path / "store").write_text(
        (tmp_path / "key").read_text() + (tmp_path / "certificate").read_text()
    )
    if sys.version_info < (3, 13):
        (tmp_path / "sitecustomize.py").write_text(STRICT)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    broker, port = (
        own(Kafka({"ssl.keystore.type": "PEM", "ssl.keystore.location": store}, {"TLS": "SSL"})),
        free_port(),
    )
    redis = own(
        Redis(config=f"tls-port {port}\ntls-cert-file {store}\ntls-key-file {store}\ntls-auth-clients no")
    )
    site = make_site(broker.address, redis.url, kafka_security_protocol="SSL")

    def trusting(authority):
        return {
            "kafka": broker.addresses["TLS"],
            "kafka_ssl_ca": tmp_path / authority,
            "redis": f"rediss://{HOST}:{port}?ssl_ca_certs={tmp_path / authority}",
        }

    found = site.run("check", check=False, **trusting("ca"))
    assert not found.returncode, found.stdout
    worker = site.serve(**trusting("ca"))
    site.send("impressions", {"experiment": "home", "arm": "a"})
    eventually(lambda: worker.counts("home"), {"a": (1, 0)})
    assert site.run("check", check=False, **trusting("other")).stdout.count("certificate verify failed") == 2
