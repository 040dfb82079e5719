// Learning from the marks, the gate's result, and rolling back.

import {ask, dateAndTime, html, sentence} from "./common.js";

const ACTIONS = {learn: "Learning from the marks", rollback: "Rolling back"};

function jobOf(job) {
  const state = job.succeeded === null ? "is running" : job.succeeded ? "is done" : "has changed nothing";
  const text = `${ACTIONS[job.action]}${job.product ? ` for ${job.product}` : ""}, which ${job.who} started at ${dateAndTime(job.started)}, ${state}.`;
  return [html("p", {class: `result ${job.succeeded === false ? "problem" : ""}`, role: "status"}, text), job.output && html("pre", {}, job.output)];
}

export async function modelsView(element, {signal}) {
  const listing = html("div"), problem = html("p", {class: "problem", role: "alert"});
  let shown = "";
  element.append(listing, problem);

  async function start(action, {product, version}) {
    if (action === "rollback" && !confirm(`Put back the model before ${version}?`)) return;
    try {
      problem.textContent = "";
      show(await ask(`models/${action}`, {method: "POST", body: {product, version}}));
    } catch (error) {
      problem.textContent = sentence(error.message);
    }
  }

  function show(state) {
    if (JSON.stringify(state) === shown) return;
    shown = JSON.stringify(state);
    const isRunning = state.job?.succeeded === null;
    const modelOf = model => html("section", {},
      html("h2", {}, `${model.product ? `${model.product}: model` : "Model"} ${model.version}`),
      model.note && html("p", {class: "muted"}, sentence(model.note)),
      html("div", {class: "row"},
        html("button", {onclick: () => start("learn", model), disabled: isRunning || !state.can_learn}, "Learn from the marks"),
        html("button", {onclick: () => start("rollback", model), disabled: isRunning}, "Roll back")));
    const about = state.can_learn ? "A new model goes on the line only if it is no worse on the samples." : "To learn here, start the line with --samples.";
    listing.replaceChildren(html("div", {}, state.models.map(modelOf), html("p", {class: "muted"}, about), state.job ? jobOf(state.job) : []));
  }

  show(await ask("models"));
  const timer = setInterval(() => signal.aborted ? clearInterval(timer) : ask("models").then(show, () => {}), 1000);
}
