"""What can befall a server. Each harm returns what ends it."""

import shutil

from tests.faults.rig import command
from worker.sandbox.process import HOST


def killed(process):
    process.kill()
    return process.start


def stopped(process):
    process.stop()
    return process.start


def frozen(process):
    process.freeze()
    return process.thaw


def full(redis):
    command(redis, "CONFIG", "SET", "maxmemory", 1)
    return lambda: command(redis, "CONFIG", "SET", "maxmemory", 0)


def read_only(redis):
    command(redis, "REPLICAOF", HOST, redis.port)  # of itself, so no other data ever comes
    return lambda: command(redis, "REPLICAOF", "NO", "ONE")


OUTAGES = (killed, frozen, full, read_only)


def emptied(redis):
    """This and the next do their harm at the end."""
    return lambda: command(redis, "FLUSHALL")


def rolled_back(redis):
    """To how it is now, as by a restart from a backup."""
    data, backup = redis.folder / "appendonlydir", redis.folder / "backup"
    redis.freeze()
    shutil.copytree(data, backup)
    redis.thaw()

    def restore():
        redis.kill()
        shutil.rmtree(data)
        backup.rename(data)
        redis.start()

    return restore
