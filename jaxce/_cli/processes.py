"""Starts the processes of a `jax.distributed` job on this machine, and joins one."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from types import FrameType

import jax

from jaxce._cli import signals

# How long the others wait for a process that has died. JAX's default is several minutes.
_PATIENCE_SECONDS = 30


def join(coordinator: str, processes: int, process_id: int) -> None:
    """Makes this process one of a job's, without probing for a cluster."""
    on_loopback = coordinator.rpartition(":")[0] in ("127.0.0.1", "localhost", "[::1]")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if on_loopback else None,
        heartbeat_timeout_seconds=_PATIENCE_SECONDS,
        shutdown_timeout_seconds=_PATIENCE_SECONDS,
    )


def hide_native_output() -> None:
    """Discards what native code prints, since Gloo, the CPU's transport, logs each connection."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def spawn(command: Sequence[str], processes: int) -> None:
    """Runs `command` once for each process, on the CPU, with the flags that join them.

    Raises:
      ChildProcessError: If one fails. The others are stopped first.
      SystemExit: On Ctrl-C or SIGTERM, once all are stopped.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*command, f"--coordinator={coordinator}", f"--processes={processes}"]
    # Processes on one machine would each claim all of its accelerators. And a job on CPUs hangs if
    # it finds its programs in JAX's cache on disk.
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    children: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)

    with signals.handling(signal.SIGINT, note), signals.handling(signal.SIGTERM, note):
        try:
            for i in range(processes):
                children.append(subprocess.Popen([*command, f"--process-id={i}"], env=environment))
            _wait(children, received)
        finally:
            for child in children:
                child.kill()  # JAX takes SIGTERM for a preemption notice, and carries on.
            for child in children:
                child.wait()


def _wait(children: Sequence[subprocess.Popen[bytes]], received: Sequence[int]) -> None:
    """Returns when all have succeeded. Raises when one fails, or a signal has been `received`."""
    while True:
        statuses = [child.poll() for child in children]
        if received:
            sys.exit(128 + received[0])
        for i, status in enumerate(statuses):
            if status:
                fate = f"exited with status {status}" if status > 0 else f"got signal {-status}"
                raise ChildProcessError(f"process {i} {fate}, so the others were stopped.")
        if None not in statuses:
            return
        time.sleep(0.05)
