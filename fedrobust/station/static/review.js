// One part at a time, which stays on the screen until the operator asks for the next.

import {NEW_KIND, aboutOf, ask, count, dateAndTime, html, markOf, pictureOf, reasonOf, sentence, table, verdictOf} from "./common.js";

const QUEUES = {rejected: "Rejected", borderline: "Borderline passes", passed: "A sample of passes"};
const MOST_KEYS = 9;

function tabsOf(queue, waiting) {
  return html("nav", {}, Object.entries(QUEUES).map(([name, title]) =>
    html("a", {href: `#/review/${name}`, "aria-current": name === queue}, `${title} (${count(waiting[name])})`)));
}

function marksOf(row) {
  if (!row.marks.length) return "";
  const said = mark => (mark.undoes ? "undone, back to " : "") + (mark.label ?? "unmarked") + (mark.kind ? ` (${mark.kind})` : "");
  return table(["When", "Who", "Mark"], row.marks.map(mark => [mark.time ? dateAndTime(mark.time) : "-", mark.who ?? "-", said(mark)]));
}

function standingOf(row) {
  return row.label ? `Marked ${markOf(row)}${row.marked_at ? `, ${dateAndTime(row.marked_at)}` : ""}.` : "Not marked yet.";
}

class Review {
  constructor(row, queue) {
    this.row = row;
    this.queue = queue;
    this.isBusy = false;
    this.keys = new Map();
    this.result = html("p", {class: "result", role: "status"}, standingOf(row));
    this.buttons = html("div");
    this.history = html("div");
    this.draw();
  }

  button(text, key, act, attributes = {}) {
    const button = html("button", {type: "button", onclick: act, ...attributes}, text, key && html("kbd", {}, key));
    if (key) this.keys.set(key.toLowerCase(), button);
    return button;
  }

  draw() {
    const row = this.row, disabled = row.decision === "error" || !row.sha256;
    const defective = kind => () => this.change("mark", {label: "defective", kind});
    const kinds = [...new Set([...row.kinds, ...(row.kind && row.kind !== NEW_KIND ? [row.kind] : [])])];
    const other = html("input", {maxlength: 60, required: true, disabled, "aria-label": "Another kind of defect", placeholder: "Another kind"});
    this.keys.clear();
    this.buttons.replaceChildren(
      html("div", {class: "row"},
        this.button("Good", "G", () => this.change("mark", {label: "good"}), {class: "good", disabled}),
        this.button("Defective", "D", defective(""), {class: "defective", disabled}),
        this.button("Undo", "U", () => this.change("undo", {}), {disabled: !row.label}),
        this.queue in QUEUES && this.button("Next", "N", () => this.next())),
      html("div", {class: "row"}, kinds.map((kind, at) =>
        this.button(kind, at < MOST_KEYS && String(at + 1), defective(kind), {class: "defective kind", disabled}))),
      html("form", {class: "row", onsubmit: event => { event.preventDefault(); defective(other.value)(); }},
        other, html("button", {disabled}, "Mark as this kind")));
    this.history.replaceChildren(marksOf(row));
  }

  say(text, isProblem = false) {
    this.result.textContent = text;
    this.result.classList.toggle("problem", isProblem);
  }

  async change(action, body) {
    const isAsItStands = action === "mark" && body.label === this.row.label && (body.kind || null) === this.row.label_kind;
    if (this.isBusy) return;
    if (isAsItStands) return this.say(standingOf(this.row));  // so a double tap makes one mark
    this.isBusy = true;
    try {
      this.row = await ask(`decisions/${this.row.id}/${action}`, {method: "POST", body: {...body, last_seen: this.row.mark ?? 0}});
      this.say(standingOf(this.row));
    } catch (error) {
      if (error.status === 409) this.row = await ask(`decisions/${this.row.id}`).catch(() => this.row);
      const conflict = `Somebody was quicker, and yours is not saved. ${standingOf(this.row)} Mark it again to replace that.`;
      this.say(error.status === 409 ? conflict : `Not saved: ${error.status ? error.message : "the line does not answer"}.`, true);
    }
    this.isBusy = false;
    this.draw();
  }

  async next() {
    try {
      const {next} = await ask(`queue/${this.queue}?before=${this.row.id}`);
      if (next) location.hash = `#/review/${this.queue}/${next}`;
      else this.say(`${standingOf(this.row)} No other part is waiting here.`);
    } catch (error) {
      this.say(sentence(error.message), true);
    }
  }

  press(event) {
    const isForAField = event.target.closest("input, dialog");
    if (!isForAField && !(event.ctrlKey || event.metaKey || event.altKey || event.repeat)) this.keys.get(event.key.toLowerCase())?.click();
  }
}

export async function reviewView(element, {path: [queue, number], signal}) {
  const {next, waiting} = await ask(`queue/${queue in QUEUES ? queue : "rejected"}`);
  if (signal.aborted) return;
  element.className = "review";
  element.append(tabsOf(queue, waiting));
  if (!number && next) return location.replace(`#/review/${queue}/${next}`);
  if (!number) return element.append(html("p", {}, "No part is waiting here."));

  const row = await ask(`decisions/${encodeURIComponent(number)}`);
  const picture = await pictureOf(row);  // no key works before the part can be seen
  const review = new Review(row, queue);
  const whole = picture.tagName === "svg" && html("a", {href: `/station/decisions/${row.id}/image?whole=true`, target: "_blank"}, "Open at full size");
  element.append(html("div", {class: "two"}, html("div", {}, picture, whole), html("div", {},
    html("div", {class: `verdict ${row.decision}`}, verdictOf(row)), html("p", {class: "reason"}, reasonOf(row)),
    html("p", {class: "source"}, row.source), html("p", {class: "muted"}, aboutOf(row)),
    review.result, review.buttons, review.history)));
  document.addEventListener("keydown", event => review.press(event), {signal});
}
