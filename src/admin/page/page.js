// Draws /status, twice a second. Outside text goes only into text nodes and properties.

/**
 * @typedef {{address: string, epoch: number, since: number}} Master
 * @typedef {{address: string, healthy: boolean, priority: number, lag_bytes: number?}} Replica
 * @typedef {{address: string, reachable: boolean, agrees: boolean, subscribed: boolean,
 *   master: string?, epoch: number?, master_down: boolean, leading: boolean, problem: string?}} Sentinel
 * @typedef {{phase: string, offset_seconds: number, duration_seconds: number}} Phase
 * @typedef {{offset_seconds: number, sentinel: string, name: string, detail: string}} Heard
 * @typedef {{held: number, resent: number, in_doubt: number, expired: number, abandoned: number, watches_lost: number}} Cost
 * @typedef {{outcome: "lossless" | "unknown"} | {outcome: "at_most", bytes: number}} Verdict
 * @typedef {{number: number, kind: keyof typeof KINDS, started: number, duration_seconds: number,
 *   from: string, to: string, epoch: number, phases: Phase[], events: Heard[],
 *   cost: Cost?, verdict: Verdict?}} Incident
 * @typedef {{name: string?, state: keyof typeof STATES, reason: string?, master: Master?,
 *   quorum: number?, down_after_seconds: number?, hold_timeout_seconds: number,
 *   sentinels: Sentinel[], replicas: Replica[], incidents: Incident[],
 *   guard: {replicas: number, reason: keyof typeof GUARDS}?,
 *   traffic: {clients: number, held_clients: number, links: number, requests: number}}} Route
 * @typedef {{version: string, started: number, now: number, readiness: string,
 *   reload_failed: boolean, routes: Route[]}} Status
 * @typedef {Node | string | false | null} Child
 */

const POLL_MS = 500;
const PATIENCE_MS = 5000;

const STATES = {
  starting: { tone: "plain", label: "Starting", flow: "waiting" },
  serving: { tone: "good", label: "Serving", flow: "flowing" },
  holding_writes: { tone: "warn", label: "Holding writes", flow: "reads only" },
  no_master: { tone: "bad", label: "No master", flow: "held" },
};

const KINDS = {
  planned: "Planned failover",
  unplanned: "Unplanned failover",
  aborted: "Failover aborted",
  outage: "Outage without a failover",
  restart: "Master restarted",
  empty_restart: "Master restarted empty",
};

const GUARDS = {
  durability: "durability is “replicated”",
  sentinels_silent: "most sentinels are silent",
  master_suspected: "the sentinels get no answer from the master",
  failover_unfinished: "a failover has begun and not finished",
};

/** @type {Record<string, string>} */
const PHASES = {
  detection: "Until a sentinel found the master down",
  agreement: "Until a quorum agreed",
  election: "Until a sentinel was elected to lead",
  promotion: "Until the chosen replica had become master",
  announcement: "Until a sentinel announced the switch",
  swap: "Until Masterline let writes flow again",
};

/** @type {(tag: string, classes: string, ...children: Child[]) => HTMLElement} */
function el(tag, classes, ...children) {
  const element = document.createElement(tag);
  element.className = classes;
  element.append(...children.filter((child) => child !== false && child !== null));
  return element;
}

/**
 * Gives `target` these children, and keeps those that have not changed, with any selection in them.
 * @type {(target: Element, children: Node[]) => void}
 */
function patch(target, children) {
  children.forEach((child, index) => {
    const old = target.childNodes[index];
    if (!old) target.append(child);
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else if (old instanceof Element) patch(old, [...child.childNodes]);
  });
  while (target.childNodes.length > children.length) target.lastChild?.remove();
}

/** @type {(count: number, noun: string) => string} */
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(...parts: (string | false)[]) => string} */
const list = (...parts) => parts.filter(Boolean).join(" · ");

/** @type {(seconds: number) => string} */
function span(seconds) {
  if (seconds < 0.01) return `${(seconds * 1000).toFixed(1)} ms`;
  if (seconds < 1) return `${(seconds * 1000).toFixed(0)} ms`;
  return `${seconds.toFixed(2)} s`;
}

/** @type {(seconds: number) => string} */
function age(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.floor(seconds))} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} days`;
}

/** @type {(classes: string, role: string, name: string, detail: string) => HTMLElement} */
function node(classes, role, name, detail) {
  const title = el("div", "", el("code", "", name), el("span", "role", role));
  return el("div", `node ${classes}`, title, el("p", "", detail));
}

/** @type {(replica: Replica) => HTMLElement} */
function replicaNode({ address, healthy, lag_bytes: lag, priority }) {
  const behind = lag === null ? "Lag unknown" : lag ? `${plural(lag, "byte")} behind` : "In sync";
  const rank = priority ? `priority ${priority}` : "never promoted";
  const detail = list(healthy ? behind : "Not replicating", rank);
  return node(healthy ? "good" : "bad", "replica", address, detail);
}

/** @type {(sentinel: Sentinel) => HTMLElement} */
function sentinelNode(sentinel) {
  const { address, agrees, leading, master_down: down } = sentinel;
  if (!sentinel.reachable) return node("bad", "sentinel", address, sentinel.problem ?? "No answer yet");
  const detail = list(
    agrees ? "Agrees" : `Names ${sentinel.master} at epoch ${sentinel.epoch}`,
    down && "finds the master down",
    leading && "leads a failover",
    !sentinel.subscribed && "polled only",
  );
  return node(agrees && !down && !leading ? "good" : "warn", "sentinel", address, detail);
}

/** @type {(route: Route, now: number, rate: number?) => HTMLElement} */
function path({ state, master, replicas, traffic }, now, rate) {
  const { tone, flow } = STATES[state];
  const load = list(
    plural(traffic.clients, "client"),
    traffic.held_clients > 0 ? `${traffic.held_clients.toLocaleString("en")} held` : plural(traffic.links, "link"),
    rate !== null && `${Math.round(rate).toLocaleString("en")} req/s`,
  );
  const adopted = master && list(`Epoch ${master.epoch}`, `adopted ${age(now - master.since)} ago`);
  const spares = replicas.map(replicaNode);
  if (master && !spares.length) spares.push(node("warn", "replica", "none", "No failover is possible"));
  return el(
    "div",
    "path",
    node("good", "proxy", "Masterline", load),
    el("div", `wire ${tone}`, el("span", "", flow)),
    node(`master ${tone}`, "master", master?.address ?? "none yet", adopted ?? "Waiting for Sentinel"),
    el("div", "trunk"),
    el("div", "replicas", ...spares),
  );
}

/** @type {(route: Route, now: number, rate: number?) => HTMLElement[]} */
function topology(route, now, rate) {
  const { guard, reason, sentinels } = route;
  const { tone, label } = STATES[route.state];
  const settings = list(
    route.quorum !== null && `Quorum ${route.quorum}`,
    route.down_after_seconds !== null && `down after ${route.down_after_seconds} s`,
    `holds for up to ${route.hold_timeout_seconds} s`,
  );
  const guarded = guard && `Each write waits for ${plural(guard.replicas, "replica")}: ${GUARDS[guard.reason]}.`;
  const agreeing = sentinels.filter((sentinel) => sentinel.agrees).length;
  return [
    el(
      "div",
      "headline",
      el("h2", "", route.name ?? "default"),
      el("span", `pill state ${tone}`, label),
      el("span", "quiet", settings),
    ),
    el(
      "div",
      "",
      reason && el("p", `notice ${tone}`, reason),
      guard && el("p", `notice ${guard.reason === "durability" ? "plain" : "warn"}`, guarded),
    ),
    path(route, now, rate),
    el("h3", "", list("Sentinels", `${agreeing} of ${sentinels.length} agree`)),
    el("div", "sentinels", ...sentinels.map(sentinelNode)),
  ];
}

/** @type {(incident: Incident) => HTMLElement} */
function waterfall({ duration_seconds: pause, phases, events }) {
  const start = Math.min(0, ...phases.map((phase) => phase.offset_seconds));
  const end = Math.max(pause, ...phases.map((phase) => phase.offset_seconds + phase.duration_seconds));
  const percent = (/** @type {number} */ seconds) => `${(100 * seconds) / (end - start || 1)}%`;
  /** @type {(offset: number, length: number, title: string) => HTMLElement} */
  const bar = (offset, length, title) => {
    const mark = Object.assign(el("span", ""), { title });
    mark.style.left = `min(${percent(offset - start)}, 100% - 3px)`;
    mark.style.width = percent(length);
    return mark;
  };
  /** @type {(classes: string, label: string, figure: string, ...bars: HTMLElement[]) => HTMLElement} */
  const lane = (classes, label, figure, ...bars) =>
    el("div", `lane ${classes}`, el("div", "", label), el("div", "track", ...bars), el("div", "", figure));
  const ticks = events
    .filter(({ offset_seconds: offset }) => start <= offset && offset <= end)
    .map((event) => bar(event.offset_seconds, 0, `${event.name} from ${event.sentinel}`));
  return el(
    "div",
    "",
    lane("paused", "Pause", span(pause), bar(0, pause, "What clients felt")),
    ...phases.map(({ phase, offset_seconds: offset, duration_seconds: length }) =>
      lane(phase, phase, span(length), bar(offset, length, PHASES[phase] ?? phase)),
    ),
    ticks.length > 0 && lane("heard", "Events", "", ...ticks),
  );
}

/** @type {(cost: Cost) => HTMLElement} */
function costs(cost) {
  /** @type {(label: string, count: number, tone: string) => HTMLElement} */
  const figure = (label, count, tone) =>
    el("div", count ? tone : "plain", el("dt", "", label), el("dd", "", count.toLocaleString("en")));
  return el(
    "dl",
    "cost",
    figure("Held", cost.held, ""),
    figure("Resent", cost.resent, ""),
    figure("In doubt", cost.in_doubt, "warn"),
    figure("Expired", cost.expired, "bad"),
    figure("Abandoned", cost.abandoned, "warn"),
    figure("WATCH lost", cost.watches_lost, "warn"),
  );
}

/** @type {(verdict: Verdict?) => HTMLElement} */
function verdictPill(verdict) {
  switch (verdict?.outcome) {
    case "lossless":
      return el("span", "pill verdict good", "No acknowledged write lost");
    case "at_most":
      return el("span", "pill verdict bad", `At most ${plural(verdict.bytes, "byte")} lost`);
    case "unknown":
      return el("span", "pill verdict warn", "Verdict on loss: unknown");
    default:
      return el("span", "pill plain", "Same master");
  }
}

/** @type {(events: Heard[]) => HTMLElement} */
function eventLog(events) {
  /** @type {(cell: string, ...texts: string[]) => HTMLElement} */
  const row = (cell, ...texts) => el("tr", "", ...texts.map((text) => el(cell, "", text)));
  const rows = events.map((event) =>
    row("td", `${event.offset_seconds.toFixed(3)} s`, event.name, event.sentinel, event.detail),
  );
  const table = el("table", "", row("th", "Time", "Event", "Sentinel", "Detail"), ...rows);
  return el("details", "", el("summary", "", plural(events.length, "Sentinel event")), table);
}

/** @type {(incident: Incident) => HTMLElement} */
function incidentCard(incident) {
  const { from, to, cost, events } = incident;
  const when = new Date(incident.started * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });
  const figures = el(
    "div",
    "",
    el("div", "pause", span(incident.duration_seconds)),
    el("div", "quiet", "until writes flowed again"),
    cost && costs(cost),
  );
  return el(
    "article",
    "incident",
    el(
      "div",
      "headline",
      el("h4", "", KINDS[incident.kind]),
      el("code", "", from === to ? to : `${from} → ${to}`),
      el("span", "quiet", list(`epoch ${incident.epoch}`, when)),
      verdictPill(incident.verdict),
    ),
    el("div", "body", figures, waterfall(incident)),
    events.length > 0 && eventLog(events),
  );
}

/** One route's section. An incident is drawn once, so an event log that is open stays open. */
class RouteView {
  live = el("div", "");
  incidents = el("div", "incidents");
  section = el("section", "route", this.live, el("h3", "", "Recent incidents"), this.incidents);
  /** @type {Map<number, HTMLElement>} Keyed by start time, since numbers begin again on a restart. */
  cards = new Map();
  /** @type {{now: number, requests: number}[]} */
  samples = [];

  /** @param {Route} route @param {number} now */
  draw(route, now) {
    patch(this.live, topology(route, now, this.rate(route.traffic.requests, now)));
    const latest = [...route.incidents].reverse();
    this.cards = new Map(latest.map((one) => [one.started, this.cards.get(one.started) ?? incidentCard(one)]));
    arrange(this.incidents, [...this.cards.values()]);
  }

  /** Requests a second, over the last few polls. @param {number} requests @param {number} now */
  rate(requests, now) {
    this.samples = [...this.samples.slice(-4), { now, requests }];
    const first = this.samples[0];
    return first && now > first.now ? Math.max(0, requests - first.requests) / (now - first.now) : null;
  }
}

/** @type {(target: Element, children: Element[]) => void} */
function arrange(target, children) {
  const same = target.children.length === children.length && children.every((child, index) => target.children[index] === child);
  if (!same) target.replaceChildren(...children);
}

/** @type {(id: string) => HTMLElement} */
const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {Map<string?, RouteView>} */
let views = new Map();

/** @type {(status: Status) => void} */
function draw({ version, now, started, readiness, reload_failed: reloadFailed, routes }) {
  patch(part("process"), [new Text(list(version, `up ${age(now - started)}`))]);
  const notices = [];
  if (readiness === "draining") notices.push("Draining: this proxy is about to stop.");
  if (reloadFailed) notices.push("The last reload was refused, and changed nothing. The log says why.");
  patch(part("notices"), notices.map((text) => el("p", "notice warn", text)));

  views = new Map(routes.map(({ name }) => [name, views.get(name) ?? new RouteView()]));
  for (const route of routes) views.get(route.name)?.draw(route, now);
  arrange(part("routes"), [...views.values()].map((view) => view.section));
  const troubled = routes.find((route) => route.state !== "serving");
  document.title = list(troubled !== undefined && STATES[troubled.state].label, "Masterline");
}

/** @type {() => Promise<Status?>} */
async function fetchStatus() {
  try {
    const response = await fetch("status", { signal: AbortSignal.timeout(PATIENCE_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function poll() {
  const status = await fetchStatus();
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (status) return draw(status);
  patch(part("notices"), [el("p", "notice bad", "Masterline does not answer. This is what it last said.")]);
  document.title = "No answer · Masterline";
}

poll();
