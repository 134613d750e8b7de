// The queue, and the jobs that ended last.

import { LISTED_JOBS, cancelJob } from "./api.js";
import { Rows, byId, h, setState, setText } from "./dom.js";
import { duration, moment } from "./format.js";
import { recordView } from "./outcome.js";

const RECENT_JOBS = 20;
const TIME_DIGITS = 14;

const queue = new Rows(byId("queue"), unfinishedRow);
const recent = new Rows(byId("recent"), endedRow);
const onlyFailed = byId("only-failed");
let ended = [];

onlyFailed.addEventListener("change", () => {
  recent.clear();
  showRecent();
});

/** `jobs` are newest first. */
export function showJobs(jobs) {
  const isUnfinished = ({ status }) => status === "queued" || status === "running";
  const hadFocus = byId("queue").contains(document.activeElement);
  queue.show(jobs.filter(isUnfinished).reverse());
  if (hadFocus && document.activeElement === document.body) byId("queue-title").focus({ preventScroll: true });

  const counts = ["running", "queued"].map((status) => {
    const count = jobs.filter((job) => job.status === status).length;
    return count && `${count}${count < LISTED_JOBS ? "" : " or more"} ${status}`;
  });
  setText(byId("queue-count"), counts.filter(Boolean).join(", "));

  ended = jobs.filter((job) => !isUnfinished(job));
  showRecent();
}

export function clearJobs() {
  queue.clear();
  recent.clear();
}

function showRecent() {
  recent.show(ended.filter((job) => !onlyFailed.checked || job.status === "failed").slice(0, RECENT_JOBS));
}

/** An id begins with the microsecond of the job's arrival. */
const arrival = ({ id }) => new Date(parseInt(id.slice(0, TIME_DIGITS), 16) / 1000);

function line(tag, job, last) {
  const [state, name, device, time] = [h("span.state"), h("span.name"), h("span.where.muted"), h("span.time")];
  function update({ id, status, label, device: deviceId, timing }) {
    setState(state, status);
    setText(name, label || `…${id.slice(TIME_DIGITS)}`);
    name.classList.toggle("muted", !label);
    setText(device, deviceId ?? "");
    setText(time, duration(timing.total_ms));
  }
  update(job);
  return { node: h(`${tag}.line`, state, name, device, time, last), update };
}

function unfinishedRow(job) {
  const [cancel, fault] = [h("button.last", "Cancel"), h("span.why.fault")];
  cancel.addEventListener("click", async () => {
    setText(cancel, "Stopping");
    setText(fault, "");
    try {
      await cancelJob(job.id);
    } catch (error) {
      setText(cancel, "Cancel");
      setText(fault, `Not cancelled: ${error.message}`);
    }
  });
  const row = line("li", job, cancel);
  row.node.append(fault);
  return row;
}

function endedRow(job) {
  const summary = line("summary", job, h("span.last.muted", moment(arrival(job)))).node;
  if (job.status === "failed") {
    summary.append(h("span.why.muted", h("code.fault", job.error.code), " ", job.error.detail));
  }
  const details = h("details", summary, recordView(job), h("p.id.muted", "Job ", h("code", job.id)));
  const isSelected = () => getSelection().containsNode(details, true);
  return { node: h("li", details), isHeld: () => details.open || details.matches(":focus-within") || isSelected() };
}
