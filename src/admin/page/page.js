// Polls the proxy and fills the page. Whatever comes from the proxy is set as text, never as markup.

import { drawAges, drawTraffic } from "./charts.js";
import { count, duration, percent, rate, size, sum } from "./format.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10000;
const ROWS_MAX = 200;
const PRODUCERS_SHOWN = 10;
const DUPLICATE_OUTCOMES = ["dropped", "tagged", "observed"];

const byId = (id) => document.getElementById(id);
const chosenTopic = () => new URLSearchParams(location.hash.slice(1)).get("topic") ?? "";
const recordsOf = (topic) => sum(Object.values(topic.records));

/** Leaves equal text alone, so that a selection survives. */
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function setChildren(id, children) {
  const html = (nodes) => [...nodes].map((node) => node.outerHTML).join("");
  if (html(byId(id).children) !== html(children)) byId(id).replaceChildren(...children);
}

function element(name, properties, children = []) {
  const created = Object.assign(document.createElement(name), properties);
  created.append(...children);
  return created;
}

/** A heading that starts with `>` has its column to the right. `total` also counts rows that were left out. */
function fillTable(id, headings, rows, whenEmpty, total = rows.length) {
  const cell = (name) => (text, column) =>
    element(name, { textContent: text, title: text, className: headings[column].startsWith(">") ? "number" : "" });
  const note = (text) => element("tr", {}, [element("td", { textContent: text, colSpan: headings.length, className: "quiet" })]);
  const body = rows.slice(0, ROWS_MAX).map((row) => element("tr", {}, row.map(cell("td"))));
  if (rows.length === 0) body.push(note(whenEmpty));
  if (rows.length > ROWS_MAX) body.push(note(`${count(rows.length - ROWS_MAX)} more are listed by kdedup status.`));
  if (total > rows.length) body.push(note(`And ${count(total - rows.length)} more.`));
  const head = element("tr", {}, headings.map((text) => text.replace(">", "")).map(cell("th")));
  setChildren(id, [element("thead", {}, [head]), element("tbody", {}, body)]);
}

function showState(text, quality) {
  setText("state", text);
  byId("state").className = `badge ${quality}`;
}

function showHeader(status) {
  if (!status.store.healthy) showState("Store failing", "bad");
  else showState(status.ready ? "Ready" : "Not ready", status.ready ? "good" : "");
  const connections = `${count(status.connections)} connection${status.connections === 1 ? "" : "s"}`;
  setText("about", `version ${status.version} · up ${duration(status.uptime_seconds)} · ${connections}`);
  const names = new Set(["", ...status.topics.map((topic) => topic.topic), chosenTopic()]);
  setChildren("topic", [...names].map((name) => new Option(name || "All topics", name)));
  byId("topic").value = chosenTopic();
  setChildren("warnings", status.warnings.map((textContent) => element("li", { textContent })));
}

function showFigures(topics, store) {
  const total = (pick) => sum(topics.map(pick));
  const [records, duplicates] = [total(recordsOf), total((topic) => topic.duplicates)];
  const [recordRate, duplicateRate] = [total((topic) => topic.records_per_second), total((topic) => topic.duplicates_per_second)];
  const outcomes = DUPLICATE_OUTCOMES.map((name) => [name, total((topic) => topic.records[name])]).filter(([, n]) => n > 0);
  setText("records", count(records));
  setText("records-note", `${rate(recordRate)} a second in the last minute`);
  setText("duplicates", count(duplicates));
  setText("duplicates-note", outcomes.map(([name, n]) => `${count(n)} ${name}`).join(" · ") || "none so far");
  setText("share", percent(duplicates, records));
  setText("share-note", recordRate > 0 ? `${percent(duplicateRate, recordRate)} in the last minute` : "since the start");
  setText("keys", store.unknown ? "unknown" : count(total((topic) => topic.window_keys)));
  setText("keys-note", store.unknown ? "the store is away" : `all windows take ${size(store.memory_bytes)}`);
  const names = outcomes.map(([name]) => name).join(" or ") || "duplicates";
  setText("duplicates-legend", names[0].toUpperCase() + names.slice(1));
}

function showAges(topics) {
  const bounds = topics[0]?.duplicate_ages.bounds_seconds ?? [];
  const counts = [...bounds, Infinity].map((_, index) => sum(topics.map((topic) => topic.duplicate_ages.counts[index])));
  const within = (share) => {
    const index = counts.findIndex((_, last) => sum(counts.slice(0, last + 1)) >= share * sum(counts));
    return index < bounds.length ? `within ${duration(bounds[index])}` : `within more than ${duration(bounds.at(-1))}`;
  };
  setText("ages-note", sum(counts) === 0 ? "No duplicates yet." : `99% came ${within(0.99)} of their twin, and all ${within(1)}.`);
  const windows = new Set(topics.map((topic) => topic.rule?.window_seconds));
  drawAges(byId("ages"), bounds, counts, windows.size === 1 && bounds.length > 0 ? [...windows][0] : undefined);
}

/** How many duplicates may have passed, and why, commonest reason first. */
function unsureRows(topics, meanings) {
  const counted = topics.flatMap(({ topic, unsure }) => Object.entries(unsure).map(([reason, n]) => ({ topic, reason, n })));
  const commonest = counted.filter(({ n }) => n > 0).sort((a, b) => b.n - a.n);
  return commonest.map(({ topic, reason, n }) => [topic, reason, count(n), meanings[reason]]);
}

function windowHeld({ rule, warming, log_read: read, window_held_seconds: held }) {
  if (!rule) return "–";
  if (read?.active && read.offsets > 0) return `warming, ${percent(read.offsets_read, read.offsets)}`;
  return warming ? "warming" : `${duration(held)} of ${duration(rule.window_seconds)}`;
}

function showTables(status, topics) {
  fillTable(
    "topics",
    ["Topic", "Action", ">Records/s", ">Records", ">Duplicates", ">Share", ">Near edge", ">No identity", ">Unsure", ">Identities", ">Bypass", ">Lag", ">Remembers"],
    topics.map((topic) => [
      topic.topic,
      topic.rule?.action ?? "no rule",
      rate(topic.records_per_second),
      count(recordsOf(topic)),
      count(topic.duplicates),
      percent(topic.duplicates, recordsOf(topic)),
      count(topic.duplicates_near_edge),
      count(topic.records.no_identity),
      count(sum(Object.values(topic.unsure))),
      status.store.unknown ? "unknown" : count(topic.window_keys),
      topic.bypass_share === null ? "–" : percent(topic.bypass_share, 1),
      topic.follow_lag_seconds === null ? "–" : `${topic.follow_lag_seconds.toFixed(1)}s`,
      status.store.unknown ? "unknown" : windowHeld(topic),
    ]),
    "Nothing has been produced to a topic with a rule. Point a producer at the proxy's listen address.",
  );
  fillTable("unsure", ["Topic", "Reason", ">Records", "Meaning"], unsureRows(topics, status.unsure_meanings), "None so far.");
  const clients = topics.flatMap((topic) => topic.clients.map((client) => ({ ...client, topic })));
  clients.sort((a, b) => b.duplicates - a.duplicates);
  fillTable(
    "clients",
    ["Client id", "Topic", ">Duplicates", ">Share"],
    clients.map(({ client_id: id, topic, duplicates }) => [id || "(none)", topic.topic, count(duplicates), percent(duplicates, topic.duplicates)]),
    "Nobody so far.",
  );
  fillTable(
    "producers",
    ["Client id", "Topics", ">Producer id", ">Idle for"],
    status.shifted_producers.slice(0, PRODUCERS_SHOWN).map((producer) => [producer.client_id || "(none)", producer.topics.join(", "), String(producer.producer_id), duration(producer.idle_seconds)]),
    status.store.unknown ? "Unknown while the store is away." : "None. Every producer can go straight to the brokers.",
    status.shifted_producers_total,
  );
  fillTable(
    "rules",
    ["Rule", "Topics", "Identity", "Match", "Window", "From", "Scope", "Action", "Offsets"],
    status.rules.map((rule) => [String(rule.number), rule.topics.join(", "), rule.identity, rule.match, duration(rule.window_seconds), rule.window_from, rule.scope, rule.action, rule.offsets]),
    "There are no rules, so everything is relayed.",
  );
}

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.json();
}

async function refresh() {
  const topic = chosenTopic();
  const query = new URLSearchParams(topic ? { topic } : {});
  const answers = await Promise.all([get("api/status"), get(`api/history?${query}`)]).catch(() => undefined);
  document.querySelector("main").classList.toggle("stale", !answers);
  if (!answers) return showState("No answer from the proxy", "bad");
  if (topic !== chosenTopic()) return;
  const [status, history] = answers;
  const topics = status.topics.filter((each) => !topic || each.topic === topic);
  showHeader(status);
  showFigures(topics, status.store);
  drawTraffic(byId("traffic"), history);
  showAges(topics);
  showTables(status, topics);
}

function poll() {
  refresh().finally(() => setTimeout(poll, POLL_MS));
}

byId("topic").addEventListener("change", ({ target }) => {
  location.hash = new URLSearchParams(target.value ? { topic: target.value } : {}).toString();
});
addEventListener("hashchange", refresh);
poll();
