"""Stands in for a web site with two ad slots, whose tracker writes events in a format of its own."""

import argparse
import csv
import json
import os
import random
import time
from pathlib import Path
from urllib.request import Request, urlopen

from kafka import KafkaProducer

WORKER = "http://" + os.environ.get("BANDIT_LISTEN", "127.0.0.1:8080")
RATES = {
    "de": {"boots": 0.30, "coats": 0.15, "hats": 0.05, "scarves": 0.05, "socks": 0.02},
    "fr": {"boots": 0.15, "coats": 0.05, "hats": 0.05, "scarves": 0.30, "socks": 0.02},
}
producer = KafkaProducer(bootstrap_servers=os.environ.get("BANDIT_KAFKA", "localhost:9092"), linger_ms=5)


def call(path, body=None):
    with urlopen(Request(WORKER + path, body and json.dumps(body).encode())) as response:
        return json.load(response)


def track(name, at=None, **fields):
    event = {"event": {"name": name}, "campaign": {"slug": "spring"}, **fields}
    producer.send("ad-events", json.dumps(event).encode(), timestamp_ms=at)


def show(answer, at=None, rate=None):
    """Reports the ad's view, and perhaps a click. Returns the reward."""
    ad = {"request_id": answer["decision_id"], "creative_id": answer["arm"], "bucket": answer.get("group")}
    track("ad_view", at, ad=ad, geo={"country": answer["segment"]})
    if clicked := random.random() < (rate or RATES[answer["segment"]][answer["arm"]]):
        track("ad_click", at, click={"request_id": answer["decision_id"]})
    return int(clicked)


def visit(pages, log):
    users = (random.randrange(10**6) for _ in range(pages))
    asked = [
        {"experiment": "spring", "k": 2, "user": user, "segment": ["de", "fr"][user % 2]} for user in users
    ]
    for ranking in call("/v1/rank", asked):
        track("page_view")
        for slot, answer in enumerate(ranking, 1):
            log.writerow([slot, answer["segment"], answer["arm"], answer["propensity"], show(answer)])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pages", type=int, default=0, help="page views to make, each logged in log.csv")
parser.add_argument("--bots", type=int, default=0, help="fake clicks on socks to make, half an hour ago")
asked = parser.parse_args()
before = call("/v1/experiments/spring")["impressions"]
with Path("log.csv").open("a", newline="") as file:
    log = csv.writer(file)
    if not file.tell():
        log.writerow(["slot", "segment", "arm", "propensity", "reward"])
    for done in range(0, asked.pages, 100):
        visit(min(100, asked.pages - done), log)
        while call("/v1/experiments/spring")["impressions"] < before + 2 * done:  # no faster than it learns
            time.sleep(0.05)
for _ in range(asked.bots):
    fake = {"decision_id": random.getrandbits(60), "arm": "socks", "segment": "de"}
    show(fake, at=int(time.time() - 1800) * 1000, rate=1)
producer.close()
while call("/v1/experiments/spring")["impressions"] < before + 2 * asked.pages + asked.bots:
    time.sleep(0.05)
