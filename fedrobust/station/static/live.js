// The last part, this shift's counts, and the parts before it.

import {aboutOf, clock, count, html, markOf, percent, pictureOf, reasonOf, verdictOf} from "./common.js";

function countsOf(shift) {
  const judged = shift.parts - shift.errors;
  const figures = {parts: count(shift.parts), rejected: count(shift.rejected), "reject rate": percent(shift.rejected, judged), errors: count(shift.errors)};
  return [
    html("h2", {}, `This shift, since ${clock(shift.since).slice(0, 5)}`),
    html("div", {class: "counts"}, Object.entries(figures).map(([name, value]) => html("div", {"data-name": name}, html("strong", {}, value), name))),
  ];
}

function tileOf(row) {
  const mark = markOf(row);
  return html("a", {class: row.decision, href: `#/review/any/${row.id}`},
    html("strong", {}, `${verdictOf(row)} ${clock(row.time)}`), row.source.length > 40 ? `…${row.source.slice(-39)}` : row.source,
    mark && html("div", {class: "muted"}, `Marked ${mark}`));
}

export function liveView(element, {signal, line}) {
  const picture = html("div"), part = html("div"), shift = html("div"), tiles = html("div", {class: "tiles"});
  let shown = null, tilesShown = "", isTouched = false;
  element.append(html("div", {class: "two"}, picture, html("div", {}, part, shift)), html("h2", {}, "The latest parts"), tiles);

  // A verdict never stands beside another part's picture, and never waits long for its own.
  async function showPart(latest) {
    const row = shown = latest[0];
    const view = row.sha256 ? row : latest.find(each => each.view_of === row.product && each.decision === row.decision && each.source.includes(row.source));
    const loading = pictureOf(view ?? row);
    const early = await Promise.race([loading, new Promise(resolve => setTimeout(resolve, 200))]);
    if (shown !== row) return;
    picture.replaceChildren(early ?? html("div", {class: "picture"}));
    part.replaceChildren(html("div", {class: `verdict ${row.view_of && row.decision === "good" ? "" : row.decision}`}, verdictOf(row)),
      html("p", {class: "reason"}, reasonOf(row)), html("p", {class: "source"}, row.source), html("p", {class: "muted"}, aboutOf(row)));
    const loaded = await loading;
    if (shown === row && !early) picture.replaceChildren(loaded);
  }

  function show({latest, shift: counts}) {
    shift.replaceChildren(...countsOf(counts));
    if (!latest.length) part.replaceChildren(html("div", {class: "verdict"}, "WAITING"), html("p", {class: "reason"}, "No part has come yet"));
    else if (latest[0].id !== shown?.id) showPart(latest);
    const state = JSON.stringify(latest.map(row => [row.id, row.mark]));
    if (state === tilesShown || isTouched) return;
    tilesShown = state;
    tiles.replaceChildren(...latest.map(tileOf));
  }

  // The tiles hold still under a finger, so that a tap opens the part that was touched.
  tiles.addEventListener("pointerdown", () => isTouched = true);
  for (const name of ["pointerup", "pointercancel"]) window.addEventListener(name, () => setTimeout(() => isTouched = false, 500), {signal});
  document.addEventListener("line", event => show(event.detail), {signal});
  show(line);
}
