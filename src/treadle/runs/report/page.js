// The report's sections, from top to bottom.

const runs = JSON.parse(document.getElementById("runs").textContent);
const PAGE = 20;
const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((total, it) => total + (it ?? 0), 0);
const mean = (values) => ((values = values.filter((it) => it != null)).length ? sum(values) / values.length : null);
const keysOf = (log) => unique(runs.flatMap((run) => unique(run[log].flatMap(Object.keys))));
const named = (run, label = "") => (runs.length > 1 ? `${run.name} ${label}` : label);
const restartsOf = (run) => run.events.filter((it) => ["restart", "resume"].includes(it.event));
const text = (...children) => html("span", { class: "text" }, children);
const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const section = (id, title, ...children) => html("section", { id }, html("h2", {}, title), children);

function duration(seconds) {
  const [unit, size] = Object.entries({ h: 3600, min: 60, s: 1 }).find((it) => seconds >= 2 * it[1]) ?? ["ms", 1e-3];
  return `${number(seconds / size)} ${unit}`;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) groups.has(key(item)) ? groups.get(key(item)).push(item) : groups.set(key(item), [item]);
  return [...groups.values()];
}

function table(heads, rows, attributes = {}) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("div", { class: "card" }, html("table", attributes, row("th", heads), rows.map((it) => row("td", it))));
}

function explanation() {
  const share = (value) => `${Math.round(100 * value)}%`;
  const episode = (it) => html("div", { class: "episode" },
    html("div", { class: "soft" }, [`step ${it.step}`, ...["reward", "advantage"].map((key) => `${key} ${number(it[key])}`),
      it.influence != null && `${share(it.influence)} of the update's pull`].filter(Boolean).join(" \u00b7 ")),
    text(String(it.prompt ?? "").slice(-300), html("mark", {}, String(it.completion ?? ""))));
  const finding = (it, index) => html("div", { class: "finding" },
    html("strong", {}, `${it.kind.replaceAll("_", " ")} from step ${it.step}`), html("div", {}, it.evidence), html("div", { class: "soft" }, it.advice),
    it.episodes.length > 0 && html("details", index ? {} : { open: "" }, html("summary", {}, "The episodes that weighed most just before"), it.episodes.map(episode)));
  const phrases = (found) => found.length > 0 && table(["phrase that rose with the reward", "early", "late", "reward with it", "without"],
    found.map((it) => [text(it.phrase), share(it.before), share(it.after), number(it.reward_with), number(it.reward_without)]), { class: "phrases" });
  return section("verdict", "Verdict", runs.map((run) => [
    html("div", { class: "card" }, runs.length > 1 && html("div", { class: "soft" }, run.name),
      run.verdict.findings.length ? run.verdict.findings.map(finding) : `No trouble was found in ${run.verdict.steps} steps.`,
      run.verdict.guard.map((it) => html("div", { class: "guard" }, `The guard, at step ${it.step}: ${it.message}`))),
    phrases(run.verdict.phrases),
  ]));
}

function overview() {
  const change = (lines, key) => `${number(lines[0]?.[key])} \u2192 ${number(lines.at(-1)?.[key])}`;
  const measure = (lines) => (lines.some((it) => it.reward != null) ? "reward" : "divergence");
  return table(["run", "model", "steps", "training reward", "held out", "time", "restarts"], runs.map((run, index) => [
    [runs.length > 1 && swatch(index), run.name],
    run.config.match(/^model: (.*)/m)?.[1] ?? "",
    `${run.metrics.at(-1)?.step ?? 0} of ${run.steps}${run.finished ? "" : ", unfinished"}`,
    change(run.metrics, "reward"),
    groupBy(run.eval, (it) => it.set).map((set) => html("div", {}, `${set[0].set} ${measure(set)}: ${change(set, measure(set))}`)),
    duration(sum(run.metrics.map((it) => it.seconds))),
    restartsOf(run).length,
  ]));
}

function curves() {
  const restarts = runs.flatMap((run) => restartsOf(run).map((it) => it.step));
  const points = (lines, key) => lines.filter((it) => typeof it[key] === "number").map((it) => [it.step, it[key]]);
  const labelOf = (key) => (key.startsWith("rewards/") ? key.slice(8) : key.match(/^sources\/([^/]+)/)?.[1] ?? "");
  const metricOf = (key) => key.split("/").slice(2).join("/");
  const of = (title, ...keys) => chart(title, keys.flatMap((key) => runs.map((run) => (
    { label: named(run, labelOf(key)), points: points(run.metrics, key) }))), restarts);
  const heldOut = (key) => chart(`Held-out ${key}`, runs.flatMap((run) => groupBy(run.eval, (it) => it.set).map((set) => (
    { label: named(run, set[0].set), points: points(set, key) }))), restarts);
  const keys = keysOf("metrics"), parts = keys.filter((key) => key.startsWith("rewards/"));
  const main = {
    divergence: "Divergence from the teacher", length: "Completion length, in tokens", entropy: "Entropy",
    logprob_gap: "Log-prob gap, engine against trainer",
  };
  const others = keys.filter((key) => !(key in main) && !/^(step$|reward$|rewards\/|seconds\/|sources\/)/.test(key));
  const ofSources = groupBy(keys.filter((key) => key.startsWith("sources/")), metricOf);
  const bySource = (leading) => ofSources.filter(([key]) => /^(reward|loss|divergence)$/.test(metricOf(key)) === leading)
    .map((same) => of(`${metricOf(same[0])}, by source`, ...same));
  const grid = (...charts) => html("div", { class: "charts" }, charts);
  return section(
    "curves", "Curves",
    grid(
      of("Reward", "reward"), ["reward", "divergence"].map(heldOut), parts.length > 1 && of("Reward, by part", ...parts),
      bySource(true), Object.entries(main).map(([key, title]) => of(title, key)),
    ),
    html("details", {}, html("summary", {}, "All other metrics"), grid(
      others.map((key) => of(key, key)), bySource(false),
      keysOf("eval").filter((key) => /^(pass@|rewards\/)/.test(key)).map(heldOut),
    )),
  );
}

function phases() {
  const keys = keysOf("metrics").filter((key) => key.startsWith("seconds/"));
  const means = runs.map((run) => keys.map((key) => sum(run.metrics.map((it) => it[key])) / (run.metrics.length || 1)));
  const longest = Math.max(...means.map(sum)) || 1;
  return section("phases", "Time of a step, by phase", html("div", { class: "card" }, runs.map((run, at) => [
    html("div", { class: "bar" }, means[at].map((seconds, index) =>
      html("span", { style: `width:${(100 * seconds) / longest}%;background:${colour(index)}` }))),
    html("div", { class: "legend" }, named(run), means[at].map((seconds, index) =>
      html("span", {}, swatch(index), `${keys[index].slice(8)} ${duration(seconds)}`))),
  ])));
}

// What the model wrote is marked. What it read before its first turn is shown apart.
const dialogue = ({ turns, credit = [] }) => text(turns.map(([read, said], at) => [at > 0 && read, html("mark", {}, said),
  (credit[at] ?? []).map((value, index) => value != null && html("span", { class: "soft" }, ` [${index ? "advantage" : "reward"} ${number(value)}]`))]));

const thumbnails = Object.assign({}, ...runs.map((run) => run.thumbnails));
const pictures = (names) => names.map((name) => thumbnails[name] && html("img", { src: thumbnails[name], alt: `image ${name}` }));

function prompt({ turns: [[read]], answer, images = [] }) {
  const shown = read.length > 160
    ? html("details", {}, html("summary", { class: "text" }, `\u2026 ${read.slice(-130).replace(/^.{0,40}\n/s, "")}`), text(read))
    : text(read);
  return [...pictures(images), shown, answer != null && html("div", { class: "soft" }, `gold answer: ${plain(answer)}`)];
}

function verdict(it) {
  const parts = Object.entries(it.rewards ?? {}).map(([name, score]) => `${name} ${number(score)}`);
  return html("div", { class: "soft" }, [
    `reward ${number(it.reward)}`, ...(parts.length > 1 ? parts : []), "advantage" in it && `advantage ${number(it.advantage)}`,
    it.turns.length > 1 && `${it.turns.length} turns`, it.finish_reason === "length" && "cut off",
  ].filter(Boolean).join(" \u00b7 "));
}

// Shows the first few items, and more on request.
function paged(items, first, render) {
  const holder = html("div");
  const show = (count) => holder.replaceChildren(...[render(items.slice(0, count)), count < items.length
    ? Object.assign(html("button", {}, `Show more (${items.length - count} left)`), { onclick: () => show(count + PAGE) })
    : []].flat());
  show(first);
  return holder;
}

function beforeAndAfter() {
  const key = (it) => JSON.stringify([it.set, it.turns[0][0], it.images?.[0]]), step = (run, at) => run.held_out.at(at)?.step;
  const column = (run, at, title) => ({
    title: `${title}, step ${step(run, at)}`,
    episodes: new Map(run.held_out.filter((it) => it.step === step(run, at)).reverse().map((it) => [key(it), it])),
  });
  const columns = runs.filter((run) => run.held_out.length).flatMap((run, index) => [
    ...(index ? [] : [column(run, 0, named(run, "before"))]), column(run, -1, named(run, "after")),
  ]);
  const prompts = unique(columns.flatMap((it) => [...it.episodes.keys()].reverse()));
  const rows = (some) => table(["prompt", ...columns.map((it) => it.title)], some.map((asked) => {
    const episodes = columns.map((it) => it.episodes.get(asked));
    return [prompt(episodes.find(Boolean)), ...episodes.map((it) => (it ? [dialogue(it), verdict(it)] : "\u2013"))];
  }), { class: "pairs" });
  return section("pairs", "Before and after", prompts.length
    ? paged(prompts, 5, rows)
    : html("p", { class: "soft" }, "Set data.eval or data.holdout to see the same prompts before and after training."));
}

function browser() {
  const groups = runs.flatMap((run) => groupBy(run.episodes, (it) => `${it.step}/${it.group}`).map((episodes) => ({
    run, episodes, step: episodes[0].step, reward: mean(episodes.map((it) => it.reward)),
    words: episodes.flatMap((it) => [...it.turns.flat(), plain(it.answer ?? ""), ...Object.values(it.failures ?? {})]).join("\n").toLowerCase(),
  })));
  const orders = {
    "newest first": (a, b) => b.step - a.step, "oldest first": (a, b) => a.step - b.step,
    "best first": (a, b) => b.reward - a.reward, "worst first": (a, b) => a.reward - b.reward,
  };
  const choice = (label, values) => html("select", { "aria-label": label }, values.map((it) => html("option", {}, it)));
  const search = html("input", { type: "search", placeholder: "Search prompts, completions and failures" });
  const [order, which] = [choice("order", Object.keys(orders)), choice("run", ["all runs", ...runs.map((it) => it.name)])];
  const step = choice("step", ["all steps", ...unique(groups.map((it) => it.step)).sort((a, b) => a - b)]);
  const [count, list] = [html("span", { class: "soft" }), html("div")];
  const card = ({ run, episodes, step, reward }, index) => html(
    "details", { class: "card group", ...(index ? {} : { open: "" }) },
    html("summary", {}, named(run, `step ${step}, group ${episodes[0].group}: mean reward ${number(reward)} of ${episodes.length} `),
      html("span", { class: "soft" }, episodes[0].turns.at(-1)[1].slice(0, 80))),
    prompt(episodes[0]),
    episodes.map((it) => html("div", { class: "episode" }, verdict(it), dialogue(it),
      pictures((it.images ?? []).filter((name) => !episodes[0].images?.includes(name))), Object.values(it.failures ?? {}).map((failure) => text(failure)))),
  );
  const update = () => {
    const found = groups.filter((it) => it.words.includes(search.value.toLowerCase())
      && (!step.selectedIndex || it.step === Number(step.value)) && (!which.selectedIndex || it.run === runs[which.selectedIndex - 1]));
    count.textContent = `${found.length} of ${groups.length} groups`;
    list.replaceChildren(paged(found.sort(orders[order.value]), PAGE, (some) => some.map(card)));
  };
  for (const control of [search, order, which, step]) control.oninput = update;
  update();
  const thinned = runs.filter((run) => run.every > 1).map((run) => html("p", { class: "soft" }, named(run, `One step in ${run.every} is shown. samples.jsonl has them all.`)));
  return section("episodes", "Episodes", html("div", { class: "controls" }, search, runs.length > 1 && which, step, order, count), thinned, list);
}

function events() {
  const rows = runs.flatMap((run) => run.events.map((it) => [named(run, `step ${it.step}`), it.time, it.event, text(it.message)]));
  return section("events", "Restarts and other events", rows.length ? table(["after", "time", "event", "message"], rows) : html("p", { class: "soft" }, "There were none."));
}

function settings() {
  return section("settings", "Config", runs.map((run) => html("details", { class: "card" }, html("summary", {}, run.name), text(run.config))));
}

document.title = `${runs.map((run) => run.name).join(", ")} \u00b7 Treadle`;
document.querySelector("main").append(html("h1", {}, document.title), explanation(), overview(), curves(), phases(), beforeAndAfter(), browser(), events(), settings());
