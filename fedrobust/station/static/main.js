// The frame round all views: their addresses, signing in, and the alarms, which show on every one.

import {ask, dateAndTime, html, sentence, session} from "./common.js";
import {chartsView, searchView} from "./look_back.js";
import {liveView} from "./live.js";
import {modelsView} from "./models.js";
import {reviewView} from "./review.js";

const VIEWS = {live: liveView, review: reviewView, search: searchView, charts: chartsView, models: modelsView};
const TITLES = {stopped: "The line has stopped", frozen: "The camera is frozen", trouble: "No part can pass",
  "defect run": "Defects in a run", "model refused": "The new model is not in use", away: "No connection"};
const SEVERE = ["stopped", "frozen", "trouble", "away"];
const MILLISECONDS_BETWEEN_LOOKS = 300, SECONDS_UNTIL_AWAY = 3;
const dialog = document.querySelector("#sign-in"), form = dialog.querySelector("form"), account = document.querySelector("#account");
let leaving = new AbortController(), line = null;

// A view gets an element of its own, so one that answers late cannot draw over the next.
async function route() {
  const [path, query] = location.hash.slice(2).split("?");
  const [name, ...rest] = (path || "live").split("/");
  const element = html("div");
  leaving.abort();
  leaving = new AbortController();
  document.querySelector("main").replaceChildren(element);
  for (const link of document.querySelectorAll("header a")) link.toggleAttribute("aria-current", link.hash.startsWith(`#/${name}`));
  try {
    const signal = leaving.signal;
    line ??= await ask("live");
    if (!Object.hasOwn(VIEWS, name)) throw new Error("there is no such view");
    await VIEWS[name](element, {path: rest, query: new URLSearchParams(query), signal, line});
  } catch (error) {
    element.append(html("p", {class: "problem"}, sentence(error.message)));
  }
}

function showAlarms(alarms) {
  const shown = alarms.map(alarm => {
    const title = TITLES[alarm.cause] ?? "The picture has changed";
    const since = ["defect run", "frozen", "trouble"].includes(alarm.cause) ? ` (since ${dateAndTime(alarm.started)})` : "";
    return html("p", {class: SEVERE.includes(alarm.cause) && "severe"},
      html("strong", {}, `${title}${alarm.product ? ` (${alarm.product})` : ""}: `), alarm.text + since);
  });
  const box = document.querySelector("#alarms");
  if (box.textContent !== shown.map(each => each.textContent).join("")) box.replaceChildren(...shown);
  document.body.classList.toggle("stale", alarms.some(alarm => ["stopped", "away"].includes(alarm.cause)) && /^(#\/live)?$/.test(location.hash));
}

async function keepLooking() {
  try {
    line = await ask("live", {seconds: SECONDS_UNTIL_AWAY});
    showAlarms(line.alarms);
    document.dispatchEvent(new CustomEvent("line", {detail: line}));
  } catch (error) {
    showAlarms([{cause: "away", text: error.status === 401 ? "sign in to see the line" : "the line does not answer, so what is shown may be old"}]);
  }
  setTimeout(keepLooking, MILLISECONDS_BETWEEN_LOOKS);
}

async function readSession() {
  Object.assign(session, {name: null, csrf: null}, await ask("session"));
  account.textContent = session.name ? `Sign out ${session.name}` : "Sign in";
  document.querySelector("#token").hidden = !session.needs_token;
}

form.addEventListener("submit", async event => {
  event.preventDefault();
  try {
    await ask("session", {method: "POST", body: Object.fromEntries(new FormData(form))});
    await readSession();
    form.reset();
    form.querySelector(".problem").textContent = "";
    dialog.close();
    route();
  } catch (error) {
    form.querySelector(".problem").textContent = sentence(error.message);
  }
});

account.addEventListener("click", async () => {
  if (!session.name) return dialog.showModal();
  await ask("session", {method: "DELETE"});
  location.reload();
});

document.addEventListener("signed-out", () => dialog.open || dialog.showModal());
window.addEventListener("hashchange", route);
await readSession();
route();
keepLooking();
