"""Starts the program as several processes: on this host, or in two network namespaces."""

import json
import shlex
import subprocess

import pytest

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# A failed job's processes are otherwise given seconds to end by themselves.
MPIRUN += ["--mca", "odls_base_sigkill_timeout", "0", "--mca", "pml", "ob1"]
LOCAL = [*MPIRUN, "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child"]
UNSHARE += ["--mount-proc"]


def mpirun(processes):
    return [*LOCAL, "-n", str(processes)]


def two_hosts(scratch, processes_each, meanwhile=":"):
    """A launcher whose hosts `near` and `far` have only a virtual cable between them. `meanwhile`
    is a shell command that runs beside the job, on `near`."""
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no namespaces")
    agent = scratch / "agent"
    agent.write_text('#!/bin/sh\nshift\nexec nsenter --target "$FAR" --net --uts sh -c "$*"\n')
    agent.chmod(0o755)
    job = [*MPIRUN, "--mca", "btl", "self,tcp", "--mca", "plm_rsh_agent", str(agent)]
    job += ["--host", f"10.77.0.1:{processes_each},10.77.0.2:{processes_each}"]
    script = f"""
        set -e
        hostname near
        unshare --net --uts sh -c 'hostname far; exec sleep 600' &
        export FAR=$!
        far() {{ nsenter --target $FAR --net --uts "$@"; }}
        until [ "$(far hostname)" = far ]; do sleep 0.01; done
        ip link add cable type veth peer name cable netns $FAR
        ip address add 10.77.0.1/24 dev cable
        far ip address add 10.77.0.2/24 dev cable
        for link in lo cable; do ip link set $link up; far ip link set $link up; done
        ({meanwhile}) &
        {shlex.join(job)} "$@"
    """
    return [*UNSHARE, "sh", "-c", script, "two_hosts"]


def speeds(folder, link):
    """Flags for a slow CPU, with this many bytes a second to the GPU."""
    hardware = {
        "devices": [{"name": "cpu", "read_bytes_per_second": 1e8, "flops": 1e8}],
        "links": [{"from": "cpu", "to": "cuda:0", "bytes_per_second": link}],
    }
    (folder / "hardware.json").write_text(json.dumps(hardware))
    return "--hardware", folder / "hardware.json"
