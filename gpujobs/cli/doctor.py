"""The `gpujobs doctor` command, which checks the service, the key and each device."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpujobs import Client, Error, Unauthorized
from gpujobs._client.session import Options as Connection
from gpujobs.cli.command import Options, Parser, report
from gpujobs.cli.exits import ExitCode, exit_for
from gpujobs.cli.output import one_line
from gpujobs.core.records import DeviceRecord

_START = "start one with gpujobs serve, which needs Linux, or name one that is running with --url or GPUJOBS_URL"
_PROTECTIONS = {
    "landlock": (
        "missing, so a kernel can read the files of the service's user, and on a CPU device write them",
        "it needs Linux 5.13 or later with Landlock enabled, and in a container, a profile that allows it",
    ),
    "seccomp": (
        "missing, so a kernel on a CPU device can use the network and kill processes",
        "install libseccomp where the service runs, and restart it",
    ),
}


class Finding(NamedTuple):
    status: Literal["ok", "warning", "failed"]
    subject: str
    detail: str
    hint: str | None = None


def configure(parser: Parser) -> None:
    parser.description = "Check the service, the key and each device, and say what is missing and how to get it."
    parser.set_defaults(handler=_doctor)


def _doctor(client: Client, options: Options) -> ExitCode:
    findings: list[Finding] = []
    code = _examine(client, options, findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.status:<9}{finding.subject:<9} {one_line(finding.detail)}")
        lines += [f"{'':<19}{one_line(finding.hint)}"] if finding.hint else []
    document = {"ok": code is ExitCode.OK, "findings": [finding._asdict() for finding in findings]}
    report(options, document, "\n".join(lines))
    return code


def _examine(client: Client, options: Options, findings: list[Finding]) -> ExitCode:
    """Add the result of each check to `findings`, stopping at a failure that makes the rest pointless."""
    connection = Connection.read(options.url, key=None, retries=0, progress=None)
    try:
        client.check_health(live=True)
    except Error as error:
        findings.append(Finding("failed", "service", str(error), None if error.status else _START))
        return ExitCode.SERVICE
    findings.append(Finding("ok", "service", f"{connection.shown_url} answers"))

    try:
        listing = client.devices(options.device)
    except Unauthorized:
        detail = "the service does not know the one in GPUJOBS_API_KEY" if connection.key else "the service needs one"
        findings.append(Finding("failed", "key", detail, "set GPUJOBS_API_KEY to a secret from its --api-keys"))
        return ExitCode.SERVICE
    except Error as error:
        findings.append(Finding("failed", "devices", str(error)))
        return exit_for(error)
    findings.append(Finding("ok", "key", "GPUJOBS_API_KEY is accepted" if connection.key else "none is needed"))

    checks = [_check(client, device) for device in listing["devices"]]
    findings += [*checks, *_gaps(listing["devices"])]
    findings += [Finding("warning", gap["backend"], gap["reason"], gap["hint"]) for gap in listing["unavailable"]]
    working = [device for device, check in zip(listing["devices"], checks, strict=True) if check.status == "ok"]
    if not working:
        detail = f"none that matches {options.device} works" if options.device else "none works"
    elif _offer_kernels(listing["devices"]) and not _offer_kernels(working):
        detail = "none of those that offer kernels works"
    else:
        return ExitCode.OK
    findings.append(Finding("failed", "devices", detail))
    return ExitCode.WRONG


def _offer_kernels(devices: list[DeviceRecord]) -> bool:
    return any(device["languages"] for device in devices)


def _check(client: Client, device: DeviceRecord) -> Finding:
    fault = device["last_fault"]
    history = fault and f"its worker was last replaced at {fault['time']}: {fault['detail']}"
    try:
        client.check_health(device["id"])
    except Error as error:
        return Finding("failed", device["id"], f"{device['name']} ({device['state']}): {error}", history)
    proof = "gets a sum right, and runs kernels" if device["languages"] else "gets a sum right"
    return Finding("ok", device["id"], f"{device['name']} ({device['state']}) {proof}", history)


def _gaps(devices: list[DeviceRecord]) -> Iterator[Finding]:
    """Yield warnings about devices that run no models, and about missing protections."""
    for device in devices:
        if reason := device["properties"].get("no_models"):
            yield Finding("warning", device["id"], f"runs no models: {reason}")
    confined = [device for device in devices if device["languages"] or "onnx" in device["ops"]]
    for name, (detail, hint) in _PROTECTIONS.items():
        if any(name not in device["protections"] for device in confined):
            yield Finding("warning", name, detail, hint)
