"""A gateway's side of the controller: it creates or finds the deployment, and then follows it."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from baton.cluster.actors import ON_HEAD, is_done, start, wait
from baton.cluster.controller import CONTROLLER, TICK_SECONDS, Controller, View
from baton.cluster.deployment import Deployment, Identity, Step, next_step
from baton.cluster.security import Secrets
from baton_workers.errors import SetupError

_START_SECONDS = 300
_POLL_SECONDS = 0.1
_NEWS_SECONDS = 2  # For Ray to tell every node of an actor's end.


def deploy(deployment: Deployment, say: Callable[[str], None]) -> Any:
    """The controller, once it runs what is asked for. Any number of gateways may do this at once."""
    while True:
        controller = start(Controller, CONTROLLER, deployment, resources=ON_HEAD, lifetime="detached", max_restarts=-1)
        try:
            running, has_served = ray.get(controller.identify.remote(), timeout=_START_SECONDS)
        except ray.exceptions.RayError as error:
            if not _is_final(error) and not isinstance(error, ray.exceptions.ActorUnavailableError):
                detail = str(error).strip().splitlines()[-1]
                raise SetupError(
                    f"the controller cannot start on Ray's head, which needs Baton too: {detail}"
                ) from None
            time.sleep(TICK_SECONDS)  # Another gateway has just replaced it, or Ray is restarting it.
            continue
        step = next_step(deployment.identity, Identity(*running), has_served)
        if step is Step.UPDATE:
            wait(controller.update.remote(deployment), _START_SECONDS)
        if step is not Step.REPLACE:
            return controller
        say(f"Replacing revision {running[0]} and all of its workers")
        ray.kill(controller)  # By its handle: its name may already be that of the new one.
        time.sleep(TICK_SECONDS)


class Attachment:
    """Holds the controller's last word. Reading it never waits, whatever has become of Ray."""

    def __init__(self, controller: Any, secrets: Secrets) -> None:
        self.view = View()
        self.queued: Callable[[], int] = lambda: 0
        self.is_over = False  # The deployment has been taken down or replaced.
        self._controller, self._secrets = controller, secrets
        self._closed = threading.Event()

    @contextmanager
    def following(self) -> Iterator[None]:
        thread = threading.Thread(target=self._follow, name="roster", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closed.set()
            thread.join(timeout=5)

    def dismiss(self) -> None:
        """Before the head ends. Joined machines would otherwise take it for away, and wait for it."""
        ray.kill(self._controller)
        time.sleep(_NEWS_SECONDS)

    def _follow(self) -> None:
        id, call = uuid.uuid4().hex, None
        while not self._closed.is_set() and not self.is_over:
            call = call or self._controller.sync.remote(id, self.queued(), self._secrets)
            if is_done(call, TICK_SECONDS):
                try:
                    self.view = ray.get(call)
                except ray.exceptions.RayError as error:
                    self.is_over = _is_final(error)
                call = None
                self._closed.wait(TICK_SECONDS if self.view.has_served else _POLL_SECONDS)


def has_ended(controller: Any, probe: Any) -> tuple[Any, bool]:
    """Never waits. Gives the probe to pass next time, and whether the controller is known to be gone."""
    if probe is None:
        return controller.identify.remote(), False
    if not is_done(probe):
        return probe, False
    try:
        ray.get(probe)
    except ray.exceptions.RayError as error:
        return None, _is_final(error)
    return None, False


def _is_final(error: ray.exceptions.RayError) -> bool:
    """While Ray is restarting the controller, calls fail in other ways."""
    return isinstance(error, ray.exceptions.ActorDiedError) and "ray.kill" in str(error)
