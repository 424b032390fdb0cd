// Draws status.json. Text only ever enters the page as text nodes.

const STAGES = {
  read: "Kafka records",
  encode: "inputs to tensors",
  infer: "Triton",
  decode: "tensors to results",
  write: "replies",
  commit: "Kafka's acks",
};
const CHART = { width: 120, height: 40 };

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const plural = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;

function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const isDrawing = tag === "svg" || tag === "path";
  const node = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children);
  return node;
}

function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// Quantities are [number, unit].

const threeDigits = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 100 ? 1 : 0 });

function amount(count) {
  if (count === null) return ["–", ""];
  if (count >= 1e6) return [threeDigits(count / 1e6), "M"];
  return count >= 1e4 ? [threeDigits(count / 1e3), "k"] : [threeDigits(count), ""];
}

function duration(seconds) {
  if (seconds === null) return ["–", ""];
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [0.001, "ms"];
  return [threeDigits(seconds / size), unit];
}

const inWords = (quantity) => quantity.join(" ").trim();
const figure = ([number, unit]) => element("b", number, element("small", unit));

function bar(share, tone = "") {
  const fill = element("div");
  fill.style.width = `${Math.min(100, 100 * share)}%`;
  return element(`div.bar.${tone}`, fill);
}

// The scale starts at zero, and ten seconds without a value make a gap.
function chart(values) {
  const top = Math.max(...values) || 1;
  const step = CHART.width / (values.length - 1);
  const runs = [[]];
  values.forEach((value, index) => {
    if (values.slice(Math.max(0, index - 4), index + 1).every((near) => near === null)) runs.push([]);
    else if (value !== null) runs.at(-1).push([index * step, CHART.height * (1 - (0.92 * value) / top)]);
  });
  const drawn = runs.filter((run) => run.length);
  const line = (run) => `M${run.join("L")}h0`;
  const area = (run) => `${line(run)}V${CHART.height}H${run[0][0]}Z`;
  const path = (kind, shape) => withAttributes(element(`path.${kind}`), { d: drawn.map(shape).join("") });
  const box = { viewBox: `0 0 ${CHART.width} ${CHART.height}`, preserveAspectRatio: "none", "aria-hidden": true };
  return withAttributes(element("svg", path("area", area), path("line", line)), box);
}

function trend(model, name, format) {
  const values = model.charts[name];
  const cell = element("td", element(`div.trend.${name}`, figure(format(model.recent[name])), chart(values)));
  return withAttributes(cell, { title: `Peak: ${inWords(format(Math.max(...values)))}` });
}

function fillTable(id, rows, whenEmpty) {
  const empty = element("tr", withAttributes(element("td.empty", whenEmpty), { colspan: 5 }));
  byId(id).replaceChildren(...(rows.length ? rows : [empty]));
}

function showState(text, tone, problems) {
  Object.assign(byId("state"), { textContent: text, className: `pill ${tone}` });
  byId("problems").replaceChildren(...problems.map((problem) => element(`li.${tone}`, problem)));
}

function showHeader(status) {
  const processes = plural(status.processes, "process", "processes");
  byId("about").textContent = [status.group, status.delivery.replaceAll("_", " "), processes].join(" · ");
  byId("version").textContent = `inferstream ${status.version}`;
  document.title = `${status.group} · inferstream`;
  const tritons = Object.entries(status.servers).map(([url, problem]) => [`Triton ${url}`, problem]);
  const servers = [["Kafka", status.kafka_problem], ...tritons];
  byId("servers").replaceChildren(...servers.map(([name, down]) => element(`span.dot.${down ? "bad" : "good"}`, name)));
  const problems = [
    ...Object.values(status.servers).filter(Boolean),
    ...status.models.filter(({ state }) => state.problem).map(({ name, state }) => `${name}: ${state.problem}`),
  ];
  if (status.unready.length) showState("Not ready", "bad", status.unready);
  else if (problems.length) showState("Degraded", "warn", problems.slice(0, 5));
  else showState("Ready", "good", []);
}

function showHeadlines({ overall, partitions, memory, models, bottleneck }) {
  const [used, allowed] = [0, 1].map((index) => sum(Object.values(memory).map((pool) => pool[index])));
  const oldest = Math.max(0, ...partitions.map((lag) => lag.seconds));
  const behind = oldest ? `records, the oldest ${inWords(duration(oldest))}` : "records";
  const failing = overall.rate ? overall.errors / overall.rate : 0;
  const errors = failing && failing < 0.001 ? "<0.1" : threeDigits(100 * failing);
  const cards = [
    ["Throughput", amount(overall.rate), `requests a second, ${plural(models.length, "model")}`],
    ["Delay", duration(overall.delay), "mean, request to reply"],
    ["Lag", amount(sum(partitions.map((lag) => lag.records))), behind, bottleneck && "warn"],
    ["Errors", [errors, "%"], `${inWords(amount(overall.errors))} a second`, failing > 0.05 && "bad"],
    ["Memory budget", [threeDigits(used / 2 ** 20), "MiB"], `in use of ${threeDigits(allowed / 2 ** 20)} MiB`],
  ];
  byId("headlines").replaceChildren(
    ...cards.map(([name, quantity, note, tone]) =>
      element(`div.card.${tone || ""}`, element("span.muted", name), figure(quantity), element("small", note)),
    ),
  );
}

function showStages({ stages, bottleneck, overall, unready }) {
  const total = sum(Object.values(stages)) || 1;
  const culprit = bottleneck?.stage === "fetch" ? "read" : bottleneck?.stage;
  byId("stages").replaceChildren(
    ...Object.entries(STAGES).map(([name, note]) => {
      const share = (stages[name] ?? 0) / total;
      const percent = element("span.muted", `${Math.round(100 * share)}%`);
      return element(name === culprit ? "li.warn" : "li", element("b", name), percent, element("small", note), bar(share));
    }),
  );
  let verdict = ["good", "Idle.", "No requests have been answered in the last ten seconds."];
  if (bottleneck) verdict = ["warn", `Bottleneck: ${bottleneck.stage}.`, bottleneck.advice];
  else if (unready.length) verdict = ["bad", "Waiting.", "Requests stay in Kafka until the worker is ready."];
  else if (overall.rate) verdict = ["good", "Keeping up.", "No stage is a bottleneck."];
  byId("verdict").replaceChildren(element(`b.${verdict[0]}`, verdict[1]), verdict[2]);
}

function modelRow(model) {
  const { problem, waiting, running, task } = model.state;
  const isActive = model.recent.rate || running;
  const state = element(...(problem ? ["span.pill.bad", "Down"] : isActive ? ["span.pill.good", "Serving"] : ["span.pill", "Idle"]));
  return element(
    "tr",
    element("td", element("b", model.name), element("small", task.replaceAll("_", " "))),
    withAttributes(element("td", state, waiting ? element("small", `${inWords(amount(waiting))} waiting`) : ""), {
      title: problem ?? "",
    }),
    trend(model, "rate", amount),
    trend(model, "batch", amount),
    trend(model, "delay", duration),
  );
}

function showPartitions({ partitions }) {
  const most = Math.max(100, ...partitions.map((lag) => lag.records));
  const rows = partitions
    .toSorted((one, other) => Math.floor(other.seconds) - Math.floor(one.seconds))
    .map((lag) =>
      element(
        "tr",
        element("td", element("code", lag.topic, element("span.muted", `:${lag.partition}`))),
        element("td", bar(lag.records / most, lag.seconds > 2 ? "warn" : "")),
        element("td.number", inWords(amount(lag.records))),
        element("td.number.muted", inWords(duration(lag.records ? lag.seconds : null))),
      ),
    );
  fillTable("partitions", rows, "This worker has no partitions.");
}

function showErrors({ incidents, now }) {
  const rows = incidents.map(({ at, code, count, model, source }) =>
    element(
      "tr",
      element("td.muted", `${inWords(duration(Math.max(1, Math.round(now - at))))} ago`),
      element("td", element("code.tag.bad", code), count > 1 ? element("small", ` × ${inWords(amount(count))}`) : ""),
      element("td", model || "–"),
      element("td.muted", element("code", source)),
    ),
  );
  fillTable("errors", rows, "No errors since the start.");
}

async function refresh() {
  // Credentials in the page's own address would make `fetch` refuse a relative one.
  const address = new URL("status.json", location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(5000) }).catch(() => null);
  const status = response?.ok && (await response.json().catch(() => null));
  document.body.classList.toggle("stale", !status);
  if (!status) return showState("No answer", "bad", ["The worker does not answer. These are its last figures."]);
  for (const show of [showHeader, showHeadlines, showStages, showPartitions, showErrors]) show(status);
  fillTable("models", status.models.map(modelRow), "");
}

do {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 2000));
} while (true);
