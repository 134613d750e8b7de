"""The `gpujobs models` command, which stores, lists and deletes ONNX models."""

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
    return table(("id", "size", "max batch", "inputs", "outputs"), map(_row, records))


def _row(model: ModelRecord) -> list[object]:
    ports = _names(model["inputs"]), _names(model["outputs"])
    return [model["id"], size_text(model["nbytes"]), model["max_batch"], *ports]


def _names(ports: list[PortRecord]) -> str:
    return ", ".join(port["name"] for port in ports)


def _details(model: ModelRecord) -> str:
    rows = [("optional input" if port.get("optional") else "input", port) for port in model["inputs"]]
    rows += [("output", port) for port in model["outputs"]]
    ports = table(("name", "role", "type"), [(port["name"], role, type_text(port)) for role, port in rows])
    return f"{_table([model])}\n\n{ports}"
