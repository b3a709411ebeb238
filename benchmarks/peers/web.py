"""Two HTTP peers on stock uvicorn: python -m benchmarks.peers.web bare|fastapi PORT"""

import gc
import math
import os
import random
import sys
import uuid

import redis.asyncio
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from worker.serving.server import UVICORN

ANSWER = b'{"experiment":"slot-0","decision_id":"0123456789abcdef0123456789abcdef","arm":"ad-0"}'
HEADERS = (b"content-type", b"application/json"), (b"content-length", b"%d" % len(ANSWER))


async def bare(scope, receive, send):
    """Reads the body and answers constant JSON."""
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": ANSWER})


class Request(BaseModel):
    experiment: str


class Answer(Request):
    decision_id: str
    arm: str


fastapi = FastAPI()
store = redis.asyncio.Redis.from_url(os.environ["BANDIT_REDIS"], decode_responses=True)


@fastapi.post("/v1/select")
async def select(request: Request) -> Answer:
    """UCB1 from one HGETALL, in which each arm has "IMPRESSIONS REWARDS"."""
    stored = await store.hgetall(request.experiment)
    counts = {arm: tuple(map(float, text.split())) for arm, text in stored.items()}
    exploration = 2 * math.log(sum(shown for shown, _ in counts.values()))
    bounds = {arm: won / shown + math.sqrt(exploration / shown) for arm, (shown, won) in counts.items()}
    best = max(bounds.values())
    arm = random.choice([arm for arm, bound in bounds.items() if bound == best])
    return Answer(experiment=request.experiment, decision_id=uuid.uuid4().hex, arm=arm)


gc.freeze()
gc.set_threshold(200_000)
print("ready", flush=True)
app = {"bare": bare, "fastapi": fastapi}[sys.argv[1]]
uvicorn.run(app, port=int(sys.argv[2]), loop="uvloop", http="httptools", **UVICORN)
