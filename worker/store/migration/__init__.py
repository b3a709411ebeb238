"""Upgrading a store of format 1, that of release 0.1.0, while replicas of that release go on selecting.

Each shard goes through these steps, and any replica may take up a step that another left:

1. `requirements`: the Redis user has the rights, and Redis has the room. Otherwise nothing is changed.
2. `upgrade`: format 1 is *held*, so that it counts no more, and `convert` builds format 2 beside it.
3. `bridge`: while both formats stand, what operators say on either side is carried to the other.
4. `retirement`: once no old replica answers a roll call, the old keys are deleted.

`steps` is what `serve` and `check` call.
"""
