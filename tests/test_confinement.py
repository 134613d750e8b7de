"""What users' code cannot reach. Every target here is a file, socket or process that the test made."""

import json
import platform
import socket
import subprocess
import sys

import pytest

from tests.harness import refused

EPERM, EACCES = -1, -13

x86_64 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel makes x86-64 system calls")


def system_call(gpu, cpu, number, a=0, b=0, c=0):
    """Have a kernel on the CPU make a system call. `a` may be text, which is passed by address."""
    source = """kernel void call(global long* result, global const char* text, long number, long a, long b, long c) {
        long returned;
        if (text) a = (long)text;
        __asm__ volatile("syscall" : "=a"(returned) : "a"(number), "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
        *result = returned; }"""
    text = None if isinstance(a, int) else {"in": list(str(a).encode() + b"\0")}
    return gpu.data(cpu.job(source, {"out": {"shape": []}}, text, number, 0 if text else a, b, c))


def test_kernels_run_in_their_own_confined_worker_with_a_clean_environment(gpu, dialect):
    assert gpu.data(dialect.good()) == [43]
    workers = {each["role"]: each for each in gpu.device(dialect.device)["workers"]}
    assert workers["user"]["pid"] != workers["builtin"]["pid"]
    assert workers["user"]["protections"] == ["landlock", "seccomp"]
    assert "DEPLOY_TOKEN" not in gpu.worker(dialect.device, "user").environ()


def test_an_include_cannot_read_the_servers_files(gpu, dialect, tmp_path):
    for secret in (tmp_path / "secret.h", gpu.data_dir / "secret.h"):
        secret.write_text("the password is swordfish\n")
        response = gpu.post(dialect.job(f'#include "{secret}"\nKERNEL nothing() {{}}'))
        refused(response, "build_failed")
        assert "swordfish" not in response.text


def test_an_include_cannot_read_the_checkout(gpu, dialect):
    response = gpu.post(dialect.job(f'#include "{__file__}"\nKERNEL nothing() {{}}'))
    refused(response, "build_failed")
    assert "EACCES" not in response.text
    assert "What users" not in response.text


@x86_64
def test_native_code_cannot_open_files(gpu, cpu, tmp_path):
    (tmp_path / "secret").write_text("swordfish")
    assert system_call(gpu, cpu, 2, "/dev/null") >= 0
    assert system_call(gpu, cpu, 2, tmp_path / "secret") == EACCES
    assert system_call(gpu, cpu, 2, f"/proc/{gpu.process.pid}/environ") == EACCES
    assert system_call(gpu, cpu, 85, tmp_path / "planted", 0o600) == EACCES


@x86_64
def test_native_code_cannot_make_a_socket(gpu, cpu):
    for family in (socket.AF_INET, socket.AF_UNIX):
        assert system_call(gpu, cpu, 41, int(family), int(socket.SOCK_STREAM)) == EPERM


@x86_64
def test_native_code_cannot_signal_another_process(gpu, cpu):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        assert system_call(gpu, cpu, 62, bystander.pid, 9) == EPERM
        assert system_call(gpu, cpu, 234, bystander.pid, bystander.pid, 9) == EPERM
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


@x86_64
def test_a_forged_reply_costs_only_its_own_worker(gpu, cpu):
    source = """kernel void forge(long channel, global const uchar* bytes) {
        long returned;
        __asm__ volatile("syscall" : "=a"(returned) : "a"(1L), "D"(channel), "S"(bytes), "d"(9L) : "rcx", "r11"); }"""
    for forged in ([255] * 9, [1, 0, 0, 0, 0, 0, 0, 0, 0xC1]):
        assert gpu.data(cpu.good()) == [43]
        channel = json.loads(gpu.worker(cpu.device, "user").cmdline()[-1])["channel"]
        refused(gpu.post(cpu.job(source, channel, {"in": forged})), "worker_lost", "makes no sense", status=503)
    assert gpu.data(cpu.good()) == [43]
