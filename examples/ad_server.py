"""An ad server's side: ask which ad to show, report the impression, and later the click."""

import json
import os
import random
from urllib.request import Request, urlopen

from kafka import KafkaProducer

WORKER = "http://" + os.environ.get("BANDIT_LISTEN", "127.0.0.1:8080")
NAMESPACE = os.environ.get("BANDIT_NAMESPACE", "bandit")
CLICK_RATES = {"blue": 0.2, "green": 0.5, "red": 0.1}  # stands in for your visitors

producer = KafkaProducer(bootstrap_servers=os.environ.get("BANDIT_KAFKA", "localhost:9092"))


def select(experiment, arms):
    body = json.dumps({"experiment": experiment, "arms": arms}).encode()
    with urlopen(Request(f"{WORKER}/v1/select", body, {"Content-Type": "application/json"})) as response:
        return json.load(response)


for _ in range(1000):
    decision = select("home", list(CLICK_RATES))
    # The ad was shown. The answer, as it is, is the impression event.
    producer.send(f"{NAMESPACE}.impressions", json.dumps(decision).encode())
    if random.random() < CLICK_RATES[decision["arm"]]:
        # The click needs only the decision's id: put that in the ad's link.
        click = {"experiment": "home", "decision_id": decision["decision_id"], "reward": 1}
        producer.send(f"{NAMESPACE}.rewards", json.dumps(click).encode())
producer.close()
print(f"Showed 1,000 ads. See {WORKER}/v1/experiments/home")
