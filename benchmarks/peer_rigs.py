"""Starts the programs in `peers`, and finds out how far each has read and what it has counted."""

import struct
import subprocess
import sys
from pathlib import Path

from benchmarks.rig import EVENT_TOPICS, Rig
from benchmarks.traffic import Counts
from worker.sandbox.process import Process
from worker.sandbox.programs import find_java, find_program

_QUIX = ["quixstreams==3.28.1", "confluent-kafka==2.12.2", "rocksdict==0.3.29", "redis==8.2.1"]
_STREAMS = Path(__file__).with_name("peers") / "streams"
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


class PeerRig(Rig):
    """A peer has finished when it has committed its offsets."""

    def has_committed(self, *topics: str) -> bool:
        ends = self.ends(*topics)
        # The last offset is the transaction's marker.
        return all(max(place.offset, 0) >= ends[place] - 1 for place in self.onlooker.committed([*ends]))

    def has_read_all(self) -> bool:
        return self.has_committed(*EVENT_TOPICS)

    def decisions_held(self) -> float | None:
        return None


class ReaderRig(PeerRig):
    def start_ingest(self) -> None:
        self.start_peer("reader")

    def check_counts(self) -> None:
        """It counts nothing."""


class LoopRig(PeerRig):
    def start_ingest(self) -> None:
        self.start_peer("batched_loop")

    def decisions_held(self) -> float:
        """Each has a key with a time to live."""
        return self.redis.info("keyspace").get("db0", {}).get("expires", 0)


class QuixRig(PeerRig):
    def start_ingest(self) -> None:
        """Quix Streams needs an older confluent-kafka than the project, so it has its own environment."""
        venv = Path(".venv-quix")
        if not (venv / "bin/pip").exists():
            print(f"Installing Quix Streams into {venv}", flush=True)
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "--disable-pip-version-check", *_QUIX], check=True)
        self.start_peer("quix", python=venv / "bin/python")


class StreamsRig(PeerRig):
    def start_ingest(self) -> None:
        jars = self.folder / "jars"
        maven = [find_program("mvn", "maven"), "--batch-mode", "--quiet", "--file", _STREAMS / "pom.xml"]
        Process("Maven", [*maven, _COPY_JARS, f"-DoutputDirectory={jars}"]).run()
        # On one core the serial collector takes the least CPU, and a large young generation makes it rare.
        options = ["-XX:+UseSerialGC", "-Xms2g", "-Xmx2g", "-Xmn1g", f"-Djava.io.tmpdir={self.folder}"]
        self.start_program(
            "Kafka Streams", [find_java(), *options, "-cp", jars / "*", _STREAMS / "Join.java"]
        )

    def has_read_all(self) -> bool:
        return super().has_read_all() and self.has_committed(f"{self.settings.namespace}-by-id-repartition")

    def counts(self) -> Counts:
        """From the changelog of its sums, where the last record of a key in each partition is its total."""
        records = self.read(f"{self.settings.namespace}-sums-changelog")
        found = Counts()
        for (_, cell), totals in {(each.partition, each.key): each.value for each in records}.items():
            for kind, total in zip(EVENT_TOPICS, struct.unpack(">dd", totals), strict=True):
                found[kind, *cell.decode().split("\n")] += total
        return found
