"use strict";
const ROWS = 50; // of each list; its search box reaches the rest
const $ = id => document.getElementById(id);
const formatter = options => new Intl.NumberFormat("en", options).format;
const whole = formatter({ maximumFractionDigits: 0 });
const short = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const exact = formatter({ minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const percent = formatter({ style: "percent", minimumFractionDigits: 1 });
const change = formatter({ style: "percent", maximumSignificantDigits: 2, signDisplay: "exceptZero" });
const total = byLabel => Object.values(byLabel).reduce((sum, value) => sum + value, 0);
const span = (format, { lower, upper }) => `${format(lower)} to ${format(upper)}`;

let health, experiments = [], report;

// Names come from anyone who can write an event. They reach the page only here and as `textContent`.
function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Keeps the children that are unchanged, and with them the reader's focus and selection.
function fill(id, children) {
  const parent = $(id);
  children.forEach((child, at) => {
    const old = parent.children[at];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastChild.remove();
}

function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).hidden = !text;
}

// The most shown of those that match the search box.
function pick(items, noun) {
  const wanted = $(`find-${noun}`).value.toLowerCase();
  const found = items.filter(item => item.name.toLowerCase().includes(wanted));
  const cut = found.length > ROWS ? `The ${ROWS} most shown of ${whole(found.length)} ${noun}s.` : "";
  say(`${noun}s-note`, wanted && !found.length ? `No ${noun} matches.` : cut);
  return found.sort((a, b) => b.impressions - a.impressions).slice(0, ROWS);
}

function chosen() {
  const given = new URLSearchParams(location.hash.slice(1));
  return { experiment: given.get("experiment"), segment: given.get("segment") ?? "" };
}
const link = place => `#${new URLSearchParams(place)}`;

function drawHealth(before) {
  const lag = total(health.consumer_lag_records), age = health.now - health.snapshot_timestamp_seconds;
  const behind = health.watermark_timestamp_seconds && lag ? health.now - health.watermark_timestamp_seconds : 0;
  const read = before && (health.events_read_total - before.events_read_total) / (health.now - before.now);
  const used = health.redis_memory_used_bytes, most = health.redis_memory_max_bytes;
  const server = isUp => (isUp ? ["up", "good"] : ["down", "bad"]);
  fill("health", Object.entries({
    "Kafka": server(health.kafka_up),
    "Redis": server(health.redis_up),
    "Events/s": [read >= 0 ? whole(read) : "…"],
    "Lag": [health.kafka_up ? short(lag) : "?"],
    "Snapshot": [`${age.toFixed(1)} s old`],
    "Rejected": [short(total(health.events_rejected_total))],
    "Duplicates": [short(health.duplicates_total)],
    "Unmatched": [short(health.unmatched_rewards_total)],
    "Memory": [`${whole(used / 2 ** 20)}${most ? ` of ${whole(most / 2 ** 20)}` : ""} MiB`],
  }).map(([name, [value, tone = ""]]) => make("div", {}, make("dt", {}, name), make("dd", { class: tone }, value))));
  return [
    !health.kafka_up && "Kafka is unreachable: no events are counted. Selection over HTTP goes on.",
    !health.redis_up && "Redis is unreachable: selections and these figures come from the last snapshot.",
    health.store_rebuilding && "Redis has lost writes. These figures stand still until ingest has read them again.",
    health.kafka_up && health.redis_up && health.ingest_blocked && "Ingest is waiting; the worker's log says for what.",
    behind > 60 && `Ingest is ${whole(behind / 60)} min behind.`,
    most && used > 0.85 * most && "Redis is nearly full.",
    health.skipped_offsets_total && `Kafka dropped ${whole(health.skipped_offsets_total)} records before they were read.`,
  ].filter(Boolean);
}

function drawExperiments() {
  const current = chosen().experiment;
  const shown = pick(experiments, "experiment").sort((a, b) => a.name.localeCompare(b.name)); // so links stay put
  fill("experiments", shown.map(({ name, impressions }) =>
    make("a", { href: link({ experiment: name }), "aria-current": name === current },
      name, make("small", {}, `${short(impressions)} impression${impressions === 1 ? "" : "s"}`))));
}

function drawFigures(arms) {
  const { verdict: { winner }, lift, regret, impressions } = report;
  const [first, second] = arms.toSorted((a, b) => b.chance_best - a.chance_best);
  const isAhead = first?.chance_best > (second?.chance_best ?? 0) + 0.01;
  const gain = !lift ? ["–", report.holdout ? "needs more impressions" : "needs a holdout"]
    : [lift.relative ? change(lift.relative.estimate) : exact(lift.estimate),
      lift.relative ? span(change, lift.relative) : `${span(exact, lift)} an impression`,
      lift.lower > 0 ? "good" : lift.upper < 0 ? "bad" : ""];
  fill("figures", Object.entries({
    "Verdict": winner !== null ? [winner, "has beaten every other arm", "good"]
      : ["No winner yet", !impressions ? "no impressions" : isAhead ? `${first.name} leads` : "no arm leads"],
    "Lift over the holdout": gain,
    "Regret": [short(regret.estimate), `cost of exploring: ${span(short, regret)}`],
    "Impressions": [whole(impressions), `earned ${whole(report.reward_sum)}`],
  }).map(([name, [value, note, tone = ""]]) =>
    make("div", { class: "card" }, make("dt", {}, name), make("dd", { class: tone }, value, make("small", {}, note)))));
}

// Each mark runs between two places on a track from 0 to 1.
function plot(label, value, title, marks) {
  const drawn = Object.entries(marks).map(([kind, ends]) => {
    const mark = make("i", { class: kind }), [from, to] = ends.map(end => Math.min(Math.max(end, 0), 1));
    Object.assign(mark.style, { left: `${100 * from}%`, width: `${100 * (to - from)}%` });
    return mark;
  });
  return make("td", { class: "plot", "data-label": label, title }, make("div", { class: "track" }, ...drawn), value);
}

function drawArms(arms) {
  const shown = pick(arms, "arm");
  // A barely tried arm's interval is the whole range: it runs off the scale rather than squash the others.
  const tried = shown.filter(arm => arm.impressions >= 100), scaled = tried.length ? tried : shown;
  const low = Math.min(0, ...scaled.map(arm => arm.lower)), high = Math.max(...scaled.map(arm => arm.upper));
  const place = value => (value - low) / (high - low);
  fill("arms", shown.map(arm => {
    const won = arm.name === report.verdict.winner, share = arm.impressions / (report.impressions || 1);
    const tags = [won && "winner", arm.paused && "paused"].filter(Boolean).map(tag => make("small", {}, tag));
    const marks = { interval: [arm.lower, arm.upper].map(place), mean: [arm.mean, arm.mean].map(place) };
    return make("tr", { class: won ? "good" : "" },
      make("th", { scope: "row" }, make("bdi", {}, arm.name), ...tags),
      plot("share", percent(share), `${whole(arm.selections)} selections`, { share: [0, share] }),
      plot("mean", arm.impressions ? exact(arm.mean) : "–", span(exact, arm), arm.impressions ? marks : {}),
      make("td", {}, whole(arm.impressions)),
      make("td", {}, percent(arm.chance_best)));
  }));
}

function drawReport() {
  $("report").hidden = !report;
  if (!report) return;
  const arms = Object.entries(report.stats).map(([name, stats]) => ({ name, ...stats }));
  say("name", report.name);
  say("definition", [
    report.policy.name ?? report.policy,
    `${whole(arms.length)} arm${arms.length === 1 ? "" : "s"}`,
    report.holdout && `${percent(report.holdout)} holdout`,
    report.half_life && `half-life ${report.half_life}`,
    !report.declared && "not declared",
  ].filter(Boolean).join(" · "));
  fill("segment", ["", ...report.segments].map(value => make("option", { value }, value || "All segments")));
  Object.assign($("segment"), { value: report.segment ?? "", hidden: !report.segments.length });
  drawFigures(arms);
  drawArms(arms);
}

async function get(path, signal) {
  const headers = sessionStorage.token ? { Authorization: `Bearer ${sessionStorage.token}` } : {};
  const response = await fetch(path, { headers, signal });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({})); // a proxy's error is not JSON
  throw Object.assign(new Error(body.error?.message ?? `status ${response.status}`), { status: response.status });
}

async function loadReport(signal) {
  const { experiment, segment } = chosen();
  try {
    const path = `v1/experiments/${encodeURIComponent(experiment)}?${new URLSearchParams({ segment })}`;
    report = experiment ? await get(path, signal) : undefined;
    say("absent", report ? "" : "No experiments yet. Declare one, or send events.");
  } catch (error) {
    if (![400, 404].includes(error.status)) throw error;
    report = undefined;
    say("absent", error.message);
  }
}

function askForToken() {
  if (sessionStorage.token) Object.assign($("login-note"), { textContent: "That token was refused.", className: "bad" });
  sessionStorage.removeItem("token");
  $("content").hidden = $("trouble").hidden = true;
  $("login").hidden = false;
  $("token").focus();
}

// The worker that answers also selects, so the page rests ten times as long as its calls took.
const rest = (began, least) => Math.min(Math.max(least, 10 * (Date.now() - began)), 30_000);
let timer, running, nextListing = 0;

async function refresh() {
  clearTimeout(timer);
  running?.abort();
  if (document.hidden && health) return;
  const own = running = new AbortController(), began = Date.now();
  const signal = AbortSignal.any([own.signal, AbortSignal.timeout(15_000)]);
  try {
    const before = health;
    health = await get("v1/status", signal);
    say("trouble", drawHealth(before).join("\n"));
    if (began >= nextListing) {
      experiments = await get("v1/experiments", signal);
      nextListing = Date.now() + rest(began, experiments.length > ROWS ? 10_000 : 0);
    }
    const [first] = experiments.toSorted((a, b) => b.impressions - a.impressions);
    if (first && !chosen().experiment) history.replaceState(null, "", link({ experiment: first.name }));
    drawExperiments();
    await loadReport(signal);
    drawReport();
    $("content").hidden = false;
  } catch (error) {
    if (own.signal.aborted) return;
    if (error.status === 401) return askForToken();
    fill("health", []);
    say("trouble", `No news from the worker (${error.message}). Any figures below are old.`);
  }
  timer = setTimeout(refresh, rest(began, 1000));
}

$("login").onsubmit = event => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  $("login").reset();
  $("login").hidden = true;
  refresh();
};
$("find-experiment").oninput = drawExperiments;
$("find-arm").oninput = drawReport;
$("segment").onchange = () => { location.hash = link({ experiment: report.name, segment: $("segment").value }); };
window.onhashchange = () => { $("find-arm").value = ""; refresh(); };
document.onvisibilitychange = refresh;
refresh();
