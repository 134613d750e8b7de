// Polls the service while the tab is in view, and asks for a key when the service does.

import { forgetKey, hasKey, listDevices, listJobs, setKey } from "./api.js";
import { clearResult, offerDevices } from "./box.js";
import { showDevices } from "./devices.js";
import { byId, setState, setText } from "./dom.js";
import { clearJobs, showJobs } from "./jobs.js";

const INTERVAL_MS = 1000;

const [dashboard, keyForm, keyInput, trouble] = ["dashboard", "key-form", "key", "trouble"].map(byId);

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const next = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

function showConnection(state, message = "") {
  setState(byId("connection"), state);
  setText(trouble, message);
  trouble.hidden = !message;
  dashboard.classList.toggle("stale", state !== "live");
  byId("forget").hidden = !hasKey();
}

async function refresh() {
  const listing = await listDevices();
  const jobs = await listJobs();
  showDevices(listing, jobs);
  offerDevices(listing.devices);
  showJobs(jobs);
  showConnection("live");
  keyForm.hidden = true;
  keyInput.value = "";
  dashboard.hidden = false;
}

async function askForKey() {
  setText(byId("key-fault"), hasKey() ? "The service does not know that key." : "");
  forgetKey();
  clearJobs();
  clearResult();
  showConnection("locked");
  dashboard.hidden = true;
  keyForm.hidden = false;
  keyInput.focus();
  keyInput.select();
  await next(keyForm, "submit");
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  setText(byId("key-fault"), "");
  setKey(keyInput.value.trim());
});
byId("forget").addEventListener("click", () => {
  forgetKey();
  location.reload();
});

for (;;) {
  while (document.hidden) await next(document, "visibilitychange");
  try {
    await refresh();
  } catch (error) {
    if (error.problem?.code === "unauthorized") {
      await askForKey();
      continue;
    }
    if (!error.problem) reportError(error);
    showConnection("unreachable", `Not up to date: ${error.message}. Trying again…`);
  }
  await pause(INTERVAL_MS);
}
