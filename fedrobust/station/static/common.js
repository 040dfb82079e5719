// What all views share. Users' text only ever enters the page as text nodes.

const SVG = "http://www.w3.org/2000/svg";
const SECONDS_TO_ANSWER = 20;
const CAUSES = {head: "Like a known defect", lesson: "Like a known defect", speck: "A speck", missing: "Something is missing",
  "out of place": "Something is out of place", "whole image": "The whole picture is unlike the good parts"};
export const NEW_KIND = "a new kind";
const WORDS = {good: "PASS", defective: "REJECT", error: "ERROR"};
export const session = {};

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter(child => child || child === 0));
  return node;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);

// The line's answer. A refusal is thrown, with its `status`.
export async function ask(path, {method = "GET", body, seconds = SECONDS_TO_ANSWER} = {}) {
  const headers = {"Content-Type": "application/json", "X-CSRF-Token": session.csrf ?? ""};
  const signal = AbortSignal.timeout(1000 * seconds);
  const reply = await fetch(`/station/${path}`, {method, headers, signal, body: body && JSON.stringify(body)});
  const content = await reply.json();
  if (reply.status === 401) document.dispatchEvent(new Event("signed-out"));
  if (!reply.ok) throw Object.assign(new Error(content.error), {status: reply.status});
  return content;
}

const twoDigits = number => String(number).padStart(2, "0");

export function clock(time) {
  const date = new Date(time);
  return [date.getHours(), date.getMinutes(), date.getSeconds()].map(twoDigits).join(":");
}

export function dateAndTime(time) {
  const date = new Date(time);
  return `${[date.getFullYear(), date.getMonth() + 1, date.getDate()].map(twoDigits).join("-")} ${clock(time)}`;
}

export const count = number => number.toLocaleString("en");
export const percent = (part, whole) => whole ? `${(100 * part / whole).toFixed(1)}%` : "-";
export const sentence = text => `${text[0].toUpperCase()}${text.slice(1)}.`;

export function verdictOf(row) {
  return row.view_of && row.decision === "good" ? "VIEW OK" : WORDS[row.decision];
}

export function reasonOf(row) {
  if (row.error) return row.error;
  if (row.score === null) return row.rejected_by ? `Rejected in the view ${row.rejected_by}` : "All of its views passed";
  const level = `score ${Math.round(100 * row.score / row.threshold)}% of the threshold`;
  if (row.decision === "good") return sentence(level).slice(0, -1);
  const cause = row.kind && row.kind !== NEW_KIND ? `Looks like ${row.kind}` : CAUSES[row.rejected_by] ?? "A place is unlike the good parts";
  return `${cause}, ${level}`;
}

export function markOf(row) {
  if (!row.label) return "";
  const kind = row.label_kind ? ` (${row.label_kind})` : "";
  return `${row.label}${kind}${row.marked_by ? ` by ${row.marked_by}` : ""}`;
}

export function aboutOf(row) {
  const product = row.view_of ? `${row.product}, a view of ${row.view_of}` : row.product;
  return [`No. ${row.id}`, dateAndTime(row.time), product, row.model && `model ${row.model}`].filter(Boolean).join(" · ");
}

// The frame with its boxes, once it has loaded.
export async function pictureOf(row) {
  const image = new Image();
  image.src = `/station/decisions/${row.id}/image?of=${row.sha256}`;
  const isThere = row.sha256 && await image.decode().then(() => true, () => false);
  if (!isThere) return html("div", {class: "picture no-picture"}, "No picture was kept.");
  const width = row.width ?? image.naturalWidth, height = row.height ?? image.naturalHeight;
  const margin = Math.max(width, height) / 100;  // so that a box never hides a speck
  const boxes = JSON.parse(row.boxes ?? "[]").map(box => svg("rect", {
    x: box.left - margin, y: box.top - margin, width: box.right - box.left + 2 * margin, height: box.bottom - box.top + 2 * margin}));
  return svg("svg", {class: "picture", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `The part of decision ${row.id}`},
    svg("image", {href: image.src, width, height}), boxes);
}

export function table(header, rows) {
  const cell = value => html("td", {class: typeof value === "string" && value.length > 20 && "text"}, value);
  return html("div", {class: "scroll"}, html("table", {},
    html("thead", {}, html("tr", {}, header.map(name => html("th", {}, name)))),
    html("tbody", {}, rows.map(row => html("tr", {}, row.map(cell))))));
}
