"""The status page, in Chromium."""

import re
import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from worker.sandbox.options import CLI
from worker.sandbox.process import HOST, Process, free_port
from worker.sandbox.servers import Redis

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A tab in which a script error, a dialog or a breach of the page's own policy fails the test."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
        yield page
    assert not faults


def figure(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def test_the_figures_change_under_traffic_and_nothing_comes_from_elsewhere(page, site, worker):
    requests = []
    page.on("request", lambda request: requests.append((request.method, request.url)))
    page.goto(worker.url)
    expect(page.get_by_text("No experiments yet")).to_be_visible()
    with Process("The traffic", [*CLI, "demo", "--worker", worker.url], env=site.env()):
        page.get_by_role("link", name="slots").click()
        expect(figure(page, "Verdict")).to_contain_text("middlehas beaten")
        for name in ("Impressions", "Duplicates"):
            expect(figure(page, name)).not_to_have_text(figure(page, name).text_content())
        page.get_by_role("link", name="banners").click()
        expect(figure(page, "Lift over the holdout")).to_contain_text(" to ")
        expect(figure(page, "Kafka")).to_have_text("up")
    assert all(method == "GET" and url.startswith(f"{worker.url}/") for method, url in requests)


def test_names_stay_text_and_the_pictures_match_the_figures(page, site, worker):
    name, segment = f"{MARKUP} a/b?c#d&é%", "<b>de</b> & 😀"
    worker.declare(name, [MARKUP, "__proto__", "untried"])
    for arm, shown, clicks, where in ((MARKUP, 3000, 600, segment), ("__proto__", 1000, 50, None)):
        event = {"experiment": name, "arm": arm, "segment": where}
        site.send("impressions", event | {"event_count": shown})
        site.send("rewards", event | {"event_count": clicks, "reward": 1})
    worker.call("POST", f"/v1/experiments/{quote(name, safe='')}/arms/untried/pause")
    page.goto(worker.url)

    expect(page.locator("#name")).to_have_text(name)
    expect(page.get_by_role("rowheader")).to_have_text([f"{MARKUP}winner", "__proto__", "untriedpaused"])
    expect(page.locator("#arms .plot")).to_have_text(
        ["75.0%", "0.200", "25.0%", "0.0500", "0.0%", "\N{EN DASH}"]
    )
    assert page.locator("img, b").count() == 0
    shares = page.locator(".share").evaluate_all(
        "marks => marks.map(m => m.offsetWidth / m.parentNode.offsetWidth)"
    )
    assert shares == pytest.approx([0.75, 0.25, 0], abs=0.02)
    best, worst = (mark.bounding_box() for mark in page.locator(".interval").all())
    assert worst["x"] + worst["width"] < best["x"]

    page.get_by_label("Segment").select_option(segment)
    expect(figure(page, "Impressions")).to_have_text("3,000earned 600")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_page_asks_for_the_token_and_keeps_it_out_of_urls(page, site):
    worker, urls = site.serve(token="s3cret", admin_token="admin"), []
    worker.declare("confidential", ["a"])
    page.on("request", lambda request: urls.append(request.url))
    answer = page.goto(worker.url)
    assert answer.status == 401
    assert "confidential" not in answer.text()
    assert "default-src 'none'" in answer.headers["content-security-policy"]
    for token, shown in (("wrong", page.get_by_text("was refused")), ("s3cret", page.locator("#name"))):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(shown).to_be_visible()
    page.reload()
    expect(page.locator("#name")).to_have_text("confidential")
    assert not any("s3cret" in url for url in [*urls, page.url])


def test_an_outage_of_kafka_redis_or_the_worker_shows_and_passes(page, make_site):
    with Redis() as redis:
        worker = make_site(kafka=f"{HOST}:{free_port()}", redis=redis.url).serve()
        worker.declare("home", ["a"])
        page.goto(worker.url)
        trouble = page.get_by_role("alert")
        expect(trouble).to_contain_text("Kafka is unreachable")
        redis.kill()
        expect(trouble).to_contain_text("Redis is unreachable")
        expect(page.locator("#name")).to_have_text("home")
        redis.start()
        expect(figure(page, "Redis")).to_have_text("up")
        worker.kill()
        expect(trouble).to_contain_text("No news from the worker")
        expect(figure(page, "Redis")).to_have_count(0)


def test_any_of_1000_experiments_and_10000_arms_can_be_found(page, site, tmp_path):
    arms = {"wide": [f"arm-{n}" for n in range(10_000)]} | {f"x{n:03}": ["a", "b"] for n in range(999)}
    file = tmp_path / "experiments.toml"
    file.write_text("".join(f"experiments.{name}.arms = {of}\n" for name, of in arms.items()))
    worker, reports = site.serve(experiments=file), set()
    page.on("request", lambda request: reports.update(re.findall(r"/experiments/(\w+)", request.url)))
    page.goto(worker.url)

    expect(page.get_by_text("The 50 most shown of 10,000 arms.")).to_be_visible()
    expect(page.get_by_role("link")).to_have_count(50)
    page.get_by_label("Find an arm").fill("ARM-9999")
    expect(page.get_by_role("rowheader")).to_have_text(["arm-9999"])
    page.get_by_label("Find an experiment").fill("x998")
    page.get_by_role("link").click()
    expect(page.get_by_role("rowheader")).to_have_text(["a", "b"])
    assert reports == {"wide", "x998"}
