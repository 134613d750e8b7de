// A card for each device, and a line for each backend that has none.

import { Chart } from "./chart.js";
import { Rows, byId, h, setState, setText } from "./dom.js";
import { moment, share } from "./format.js";

const cards = new Rows(byId("devices"), card);
const absences = new Rows(byId("unavailable"), absence);

export function showDevices({ devices, unavailable }, jobs) {
  const running = (id) => jobs.filter((job) => job.status === "running" && job.device === id).length;
  const isCluster = new Set(devices.map((device) => device.node)).size > 1;
  const nameOf = ({ node, name }) => (isCluster ? `${node} · ${name}` : name);
  cards.show(devices.map((device) => ({ ...device, name: nameOf(device), running: running(device.id) })));
  absences.show(unavailable.map((each) => ({ ...each, id: `${each.backend} ${each.reason}` })));
}

function card({ id }) {
  const [state, name, facts, fault] = [h("span.state"), h("p.name.muted"), h("p.note.muted"), h("p.note.muted")];
  const [load, memory] = [new Chart("load"), new Chart("memory")];
  return {
    node: h("article.card.device", h("div.heading", h("h3", id), state), name, load.node, memory.node, facts, fault),
    update(device) {
      setState(state, device.state);
      setText(name, (name.title = device.name));
      load.add(loadOf(device));
      memory.add(memoryOf(device));
      setText(facts, factsOf(device));
      setText(fault, faultOf(device));
    },
  };
}

function loadOf({ telemetry, running, queued }) {
  const percent = telemetry.utilization_percent ?? null;
  if (percent !== null) {
    return { title: "Utilisation", text: `${percent}%${queued ? `, ${queued} queued` : ""}`, value: percent, top: 100 };
  }
  const text = [running && `${running} running`, queued && `${queued} queued`].filter(Boolean).join(", ");
  return { title: "Load", text: text || "no jobs", value: running + queued, top: 2 };
}

function memoryOf({ telemetry, memory: { total_bytes: total, free_bytes: free } }) {
  const used = telemetry.memory_used_bytes ?? (free === null ? null : total - free);
  return { title: "Memory", text: used === null ? "not reported" : share(used, total), value: used, top: total };
}

function factsOf({ telemetry: { temperature_c, power_w, clock_mhz, throttling } }) {
  const facts = [
    temperature_c && `${temperature_c} °C`,
    power_w && `${Math.round(power_w)} W`,
    clock_mhz && `${clock_mhz} MHz`,
    throttling?.length && `throttled by ${throttling.join(", ")}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function faultOf({ restarts, last_fault: fault }) {
  const facts = [
    restarts && `${restarts} ${restarts === 1 ? "restart" : "restarts"}`,
    fault && `${fault.code} (${moment(new Date(fault.time))}): ${fault.detail}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function absence({ backend, reason, hint }) {
  return { node: h("li", h("strong", backend), ` is unavailable: ${reason}`, hint && h("span.muted", hint)) };
}
