"""A folder in which one node's workers note themselves, so that its probe and preStop hook need no gateway and no Ray.

ID.address holds a worker's address. ID.ready holds its pid, and exists while it is ready.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 0.5


def note_worker(id: str, address: str, is_ready: Callable[[], bool]) -> None:
    """Keeps its notes true until the process ends, if the node has a BATON_RUN_DIR."""
    if not (name := os.environ.get("BATON_RUN_DIR")):
        return
    folder = Path(name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write(folder / f"{id}.address", address)

    def follow() -> None:
        while True:
            with suppress(OSError, ValueError):  # Another worker may be clearing the same notes.
                if is_ready():
                    _write(folder / f"{id}.ready", str(os.getpid()))
                else:
                    (folder / f"{id}.ready").unlink(missing_ok=True)
                for note in folder.glob("*.ready"):
                    if not psutil.pid_exists(int(note.read_text())):
                        note.unlink()
            time.sleep(_POLL_SECONDS)

    threading.Thread(target=follow, name="run dir", daemon=True).start()


def noted_workers(folder: Path) -> dict[str, str]:
    """Ids by address. A worker that has ended leaves this note, and its port refuses connections."""
    return {path.read_text(): path.stem for path in sorted(folder.glob("*.address"), key=os.path.getmtime)}


def _write(path: Path, text: str) -> None:
    (draft := path.with_suffix(".new")).write_text(text)
    draft.replace(path)
