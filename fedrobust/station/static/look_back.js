// Searching the record, and its charts. Both keep their filters in the address.

import {ask, count, dateAndTime, html, markOf, percent, reasonOf, svg, table, verdictOf} from "./common.js";

function field(label, name, query, type = "search") {
  return html("label", {}, label, html("input", {name, type, value: query.get(name)}));
}

function choice(label, name, query, options) {
  const option = ([value, text]) => html("option", {value, selected: value === query.get(name)}, text);
  return html("label", {}, label, html("select", {name}, [["", "any"], ...options].map(option)));
}

function filters(view, query, line, ...first) {
  const products = line.products.filter(Boolean);
  const apply = event => {
    event.preventDefault();
    const hash = `#/${view}?${new URLSearchParams([...new FormData(event.target)].filter(([, value]) => value))}`;
    if (hash === location.hash) window.dispatchEvent(new Event("hashchange")); else location.hash = hash;
  };
  return html("form", {class: "row", onsubmit: apply}, first,
    field("From", "since", query, "datetime-local"), field("Until", "until", query, "datetime-local"), field("Model", "model", query),
    products.length > 0 && choice("Product", "product", query, products.map(name => [name, name])), html("button", {}, "Show"));
}

// The times in the address are those of this browser's zone.
function forTheLine(query) {
  const isTime = name => name === "since" || name === "until";
  return new URLSearchParams([...query].map(([name, value]) => [name, isTime(name) ? new Date(value).toISOString() : value]));
}

export async function searchView(element, {query, line}) {
  const decisions = [["good", "pass"], ["defective", "reject"], ["error", "error"]];
  element.append(filters("search", query, line, field("Serial number or source", "source", query), choice("Decision", "decision", query, decisions)));
  const {rows, has_more} = await ask(`decisions?${forTheLine(query)}`);
  if (!rows.length) return element.append(html("p", {}, "No decision fits."));
  const older = new URLSearchParams(query);
  older.set("before", rows.at(-1).id);
  const cells = row => [html("a", {href: `#/review/any/${row.id}`}, row.id), dateAndTime(row.time), row.source, row.product, verdictOf(row), reasonOf(row), markOf(row)];
  element.append(
    html("div", {class: "row"}, html("a", {class: "button", href: `/station/decisions.csv?${forTheLine(query)}`}, "Export all that fit as CSV")),
    table(["No.", "Time", "Source", line.products[0] ? "Product" : "", "Decision", "Reason", "Mark"], rows.map(cells)),
    html("div", {class: "row"}, has_more && html("a", {class: "button", href: `#/search?${older}`}, "Older ones")));
}

function ratesChart(periods, width) {
  const height = 240, left = 56, bottom = height - 28, step = (width - left) / periods.length;
  const rate = period => period.rejected / (period.parts - period.errors || 1);
  const top = Math.max(0.1, Math.ceil(10 * Math.max(...periods.map(rate))) / 10);
  const y = share => bottom - (bottom - 10) * share / top;
  const gridLine = share => [svg("line", {x1: left, x2: width, y1: y(share), y2: y(share)}),
    svg("text", {x: left - 6, y: y(share) + 5, "text-anchor": "end"}, `${Math.round(100 * share)}%`)];
  const bar = (period, at) => period.parts > 0 && svg("rect", {class: period.parts > period.errors ? "rejected" : "errors",
    x: left + (at + 0.1) * step, width: 0.8 * step, y: y(rate(period)) - 2, height: bottom - y(rate(period)) + 2},
    svg("title", {}, `${dateAndTime(period.start)}: ${count(period.rejected)} of ${count(period.parts)} rejected, ${count(period.errors)} errors`));
  const end = new Date(Date.parse(periods.at(-1).start) + 60000 * periods[0].minutes);
  const label = (time, x, anchor) => svg("text", {x, y: height - 6, "text-anchor": anchor}, dateAndTime(time).slice(0, -3));
  return svg("svg", {class: "chart rates", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Reject rate over time"},
    [0, top / 2, top].flatMap(gridLine), periods.map(bar), label(periods[0].start, left, "start"), label(end, width, "end"));
}

function paretoChart(kinds) {
  const all = kinds.reduce((sum, [, number]) => sum + number, 0);
  let soFar = 0;
  return html("div", {class: "pareto"}, kinds.flatMap(([kind, number]) => [
    html("span", {}, kind || "no kind named"), html("meter", {value: number, max: kinds[0][1]}),
    html("span", {}, `${count(number)}, with those above ${percent(soFar += number, all)}`)]));
}

function placesChart(places, side) {
  const most = Math.max(...places);
  const cell = (number, at) => number > 0 && svg("rect", {class: "rejected", x: at % side, y: Math.floor(at / side), width: 1, height: 1,
    opacity: 0.15 + 0.85 * number / most}, svg("title", {}, count(number)));
  return [svg("svg", {class: "chart places", viewBox: `0 0 ${side} ${side}`, role: "img", "aria-label": "Where defects lie"}, places.map(cell)),
    html("p", {class: "muted"}, `The square stands for the camera's frame. The darkest cell holds ${count(most)}.`)];
}

function periodInWords(minutes) {
  const [number, unit] = minutes >= 1440 ? [minutes / 1440, "day"] : minutes >= 60 ? [minutes / 60, "hour"] : [minutes, "minute"];
  return number === 1 ? unit : `${number} ${unit}s`;
}

export async function chartsView(element, {query, line}) {
  element.append(filters("charts", query, line));
  const {rates, kinds, places, side, alarms} = await ask(`charts?${forTheLine(query)}`);
  if (!rates.length) return element.append(html("p", {}, "No decision fits."));
  const total = name => rates.reduce((sum, period) => sum + period[name], 0);
  const isOneProduct = line.products.length === 1 || query.has("product");
  const alarmCells = alarm => [dateAndTime(alarm.started), alarm.ended ? dateAndTime(alarm.ended) : "it stands", alarm.product, alarm.text];
  element.append(
    html("h2", {}, `Reject rate in each ${periodInWords(rates[0].minutes)}`),
    html("p", {class: "total"}, `${count(total("rejected"))} of ${count(total("parts"))} parts were rejected, and ${count(total("errors"))} gave an error.`),
    ratesChart(rates, element.clientWidth),
    html("div", {class: "two"},
      html("div", {}, html("h2", {}, "Kinds of defect"), html("p", {class: "muted"}, "By the operators' marks, and where there is none by the model."), paretoChart(kinds)),
      html("div", {}, html("h2", {}, "Where defects lie"), isOneProduct ? placesChart(places, side) : html("p", {}, "Choose one product."))),
    html("h2", {}, "The latest alarms"),
    alarms.length ? table(["From", "Until", line.products[0] ? "Product" : "", "Alarm"], alarms.map(alarmCells)) : html("p", {}, "There has been none."));
}
