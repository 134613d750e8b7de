"""The `gpujobs devices` command, which lists the service's devices."""

import sys
from time import sleep

from gpujobs import Client
from gpujobs.cli.command import Options, Parser, report, seconds
from gpujobs.cli.output import is_terminal, one_line, size_text, table
from gpujobs.core.records import DeviceList, DeviceRecord

_HEADINGS = ("id", "type", "state", "free", "memory", "load", "queued", "name")
_CLEAR = "\x1b[H\x1b[J"


def configure(parser: Parser) -> None:
    parser.description = "List the devices, in order of preference."
    text = "list them again every SECONDS [1], until Ctrl-C; with --json, each time is one line"
    parser.add_argument("--watch", metavar="SECONDS", nargs="?", type=seconds, const=1, help=text)
    parser.set_defaults(handler=_list)


def _list(client: Client, options: Options) -> None:
    while True:
        listing = client.devices(options.device)
        if options.watch and not options.json and is_terminal():
            sys.stdout.write(_CLEAR)
        report(options, listing, _text(listing))
        if not options.watch:
            return
        sleep(options.watch)


def _text(listing: DeviceList) -> str:
    missing = [f"{gap['backend']} is unavailable: {one_line(gap['reason'])}" for gap in listing["unavailable"]]
    headings = list(_HEADINGS)
    rows = list(map(_row, listing["devices"]))
    if len({device["node"] for device in listing["devices"]}) > 1:
        headings.insert(1, "node")
        for row, device in zip(rows, listing["devices"], strict=True):
            row.insert(1, device["node"])
    return "\n".join([table(headings, rows), *missing])


def _row(device: DeviceRecord) -> list[object]:
    memory = device["memory"]
    telemetry = device["telemetry"]
    units = {"utilization_percent": "%", "temperature_c": "C", "power_w": "W"}
    load = " ".join(f"{telemetry[name]:.0f}{unit}" for name, unit in units.items() if telemetry.get(name) is not None)
    sizes = size_text(memory["free_bytes"]), size_text(memory["total_bytes"])
    return [device["id"], device["type"], device["state"], *sizes, load, device["queued"], device["name"]]
