// The box in which a job is edited and run.

import { Failure, runJob } from "./api.js";
import { Rows, byId, h, setState } from "./dom.js";
import { problemView, recordView } from "./outcome.js";
import { PRESETS } from "./presets.js";

const [form, result, run, stop] = ["box", "result", "run", "stop"].map(byId);
const editors = { job: byId("job"), source: byId("source") };
const choices = new Rows(byId("device"), ({ id }) => ({ node: new Option(id || "default", id) }));
const drafts = structuredClone(PRESETS);
let draft;
let running = null;

export function offerDevices(devices) {
  choices.show([{ id: "" }, ...devices]);
}

export function clearResult() {
  result.replaceChildren();
}

function choose(chosen) {
  draft = chosen;
  byId("source-field").hidden = !("source" in draft);
  for (const [field, editor] of Object.entries(editors)) {
    editor.value = draft[field] ?? "";
    numberLines(editor);
  }
}

function numberLines(editor) {
  editor.rows = editor.value.split("\n").length;
  editor.previousElementSibling.textContent = Array.from({ length: editor.rows }, (_, index) => index + 1).join("\n");
}

function showResult(status, device, view) {
  const heading = h("div.heading", setState(h("span.state"), status), device && h("span.muted", `on ${device}`));
  result.replaceChildren(h("div.outcome", heading, view));
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === stop) run.focus();
  stop.hidden = !running;
  run.setAttribute("aria-disabled", Boolean(running)); // `disabled` would take the focus away.
}

async function submit() {
  setRunning(new AbortController());
  showResult("running");
  try {
    const record = await runJob({ ...draft, device: byId("device").value }, running.signal);
    showResult(record.status, record.device, recordView(record));
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    if (running.signal.aborted || error.problem.code === "cancelled") showResult("cancelled");
    else showResult("failed", null, problemView(error.problem));
  } finally {
    setRunning(null);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) submit();
});
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => running.abort()); // Hanging up cancels the job.

for (const [field, editor] of Object.entries(editors)) {
  editor.addEventListener("input", () => {
    draft[field] = editor.value;
    numberLines(editor);
  });
}
for (const each of drafts) {
  const radio = Object.assign(h("input"), { type: "radio", name: "preset", checked: each === drafts[0] });
  radio.addEventListener("change", () => choose(each));
  byId("presets").append(h("label", radio, each.name));
}
choose(drafts[0]);
