"""`gpujobs models`."""

from pathlib import Path

from gpujobs import Client
from gpujobs.cli.command import Options, Parser, positive, report, seconds
from gpujobs.cli.files import read_bytes
from gpujobs.cli.output import size_text, table, type_text
from gpujobs.core.records import ModelRecord, PortRecord


def configure(parser: Parser) -> None:
    parser.description = "Your ONNX models, for gpujobs run onnx model=ID. With no action, it lists them."
    parser.action("list", _list, "list them")
    putting = parser.action("put", _put, "store one, or replace it")
    putting.add_argument("file", type=Path, help="an .onnx file")
    putting.add_argument("--max-batch", metavar="ROWS", type=positive, help="join concurrent jobs, up to so many rows")
    putting.add_argument("--max-wait-ms", metavar="MS", type=float, help="how long a batch waits to fill")
    putting.add_argument("--timeout-s", metavar="SECONDS", type=seconds, help="limit on loading it")
    parser.action("show", _show, "show one's inputs and outputs")
    parser.action("delete", _delete, "delete one")


def _list(client: Client, options: Options) -> None:
    records = client.models()
    report(options, {"models": records}, _table(records))


def _put(client: Client, options: Options) -> None:
    query = {name: getattr(options, name) for name in ("max_batch", "max_wait_ms", "timeout_s", "device")}
    record = client.put_model(options.id, read_bytes(options.file), **query)
    report(options, record, _details(record))


def _show(client: Client, options: Options) -> None:
    record = client.get_model(options.id)
    report(options, record, _details(record))


def _delete(client: Client, options: Options) -> None:
    client.delete_model(options.id)
    report(options, {"deleted": options.id}, "")


def _table(records: list[ModelRecord]) -> str:
    rows = [
        (each["id"], size_text(each["nbytes"]), each["max_batch"], _names(each["inputs"]), _names(each["outputs"]))
        for each in records
    ]
    return table(("id", "size", "max batch", "inputs", "outputs"), rows)


def _names(ports: list[PortRecord]) -> str:
    return ", ".join(each["name"] for each in ports)


def _details(model: ModelRecord) -> str:
    rows = [("optional input" if each.get("optional") else "input", each) for each in model["inputs"]]
    rows += [("output", each) for each in model["outputs"]]
    ports = table(("name", "role", "type"), [(each["name"], role, type_text(each)) for role, each in rows])
    return f"{_table([model])}\n\n{ports}"
