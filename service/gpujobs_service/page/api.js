// The service's HTTP API, and the key that goes with each request.

const KEY = "gpujobs.key";
const PATIENCE_MS = 15_000;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|(-?\d[\d.eE+-]*)/g;
export const LISTED_JOBS = 50;

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

/** `problem` is the service's own, or a stand-in where it gave none. */
export class Failure extends Error {
  constructor(problem) {
    super(problem.detail);
    this.problem = problem;
  }
}

async function request(path, options) {
  const headers = { Accept: "application/json" };
  // Secrets are ASCII. Anything else would make `fetch` throw, where the service should refuse it.
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY).replace(/[^ -~]/g, " ? ")}`;
  let response, text;
  try {
    response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS), ...options });
    text = await response.text();
  } catch {
    throw new Failure({ code: "unreachable", detail: "the service does not answer" });
  }
  if (response.ok) return text;
  if (response.headers.get("Content-Type") === "application/problem+json") throw new Failure(JSON.parse(text));
  throw new Failure({ code: "unreachable", detail: `the answer has the status ${response.status}` });
}

export const listDevices = async () => JSON.parse(await request("devices"));

/** The newest of each status, so that a long queue hides no ended job, nor a run of successes a failure. */
export async function listJobs() {
  const jobs = new Map();
  // In the order of a job's life, so one that moves on meanwhile is seen twice rather than missed.
  for (const statuses of [["queued"], ["running"], ["succeeded", "failed", "cancelled"]]) {
    const pages = await Promise.all(statuses.map((status) => request(`jobs?status=${status}&limit=${LISTED_JOBS}`)));
    for (const job of pages.flatMap((page) => JSON.parse(page).jobs)) jobs.set(job.id, job);
  }
  return [...jobs.values()].sort((a, b) => (a.id < b.id ? 1 : -1));
}

export const cancelJob = (id) => request(`jobs/${id}/cancel`, { method: "POST" });

/**
 * JavaScript's numbers round 64-bit integers and make `1.0` an integer. So the job goes as the text that was typed,
 * and the values of its outputs come back as the text that the service wrote.
 */
export async function runJob({ job, source, device }, signal) {
  const body = new FormData();
  body.set("job", new Blob([job])); // As plain fields, their line ends would be rewritten.
  if (source) body.set("source", new Blob([source]));
  if (device) body.set("device", device);
  const text = await request("jobs", { method: "POST", body, signal });
  const asText = JSON.parse(text.replace(STRING_OR_NUMBER, (token, number) => (number ? `"${number}"` : token)));
  const record = JSON.parse(text);
  record.outputs.forEach((output, index) => (output.data = asText.outputs[index].data));
  return record;
}
