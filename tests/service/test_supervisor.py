"""What the controller does about workers and about gateways' differing wishes, with no Ray and no clock."""

import itertools
from dataclasses import replace

import pytest

from baton.cluster.config import Address, ClusterConfig
from baton.cluster.deployment import Identity, Step, next_step
from baton.cluster.groups import Pool, Shape
from baton.cluster.scaling import Targets
from baton.cluster.security import Secrets
from baton.cluster.supervisor import DRAIN_SECONDS, PATIENCE_SECONDS, Member, Sighting, Supervisor
from baton.router.policy import Role
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_workers.errors import SetupError

SHAPE = Shape(Role.DECODE, "cpu", {}, {}, 1, 8, None)


class Simulation:
    """Workers take three seconds to load, and drain once they have no requests. A tick is a second."""

    def __init__(self, *pools):
        self.pools, self.now, self.events = pools, 0, []
        self.workers, self.queued, self._ports = {}, 0, itertools.count()
        numbers = itertools.count()
        self.new_id = lambda pool: f"{pool}-{next(numbers)}"
        self.supervisor = Supervisor(self, self.new_id)
        self.run(10)

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for status, _ in self.workers.values():
                status.progress += 1
                if status.state == "loading" and status.progress >= 3:
                    status.state = "ready"
                if status.state == "draining" and not status.active_requests:
                    status.state = "drained"
            self.supervisor.tick(self.now, self.pools, Targets(up_after=2, down_after=20), self.queued)

    def set(self, id, **fields):
        for name, value in fields.items():
            setattr(self.workers[id][0], name, value)

    def times(self, action):
        return [at for at, done, _ in self.events if done == action]

    def states(self):
        return {status.id: status.state for status in self.supervisor.statuses()}

    def start(self, id, shape):
        if id not in self.workers:
            self.events.append((self.now, "start", id))
            status = WorkerStatus(state="loading", role=shape.role, total_slots=shape.max_requests)
            self.workers[id] = status, f"host:{next(self._ports)}"

    def look(self, ids):
        return {id: self._sighting(id) for id in ids}

    def _sighting(self, id):
        if id not in self.workers:
            return Sighting(WorkerStatus(state="failed"), ended=True)
        status, address = self.workers[id]
        return Sighting(
            None if status.state == "paused" else WorkerStatus.FromString(status.SerializeToString()), address
        )

    def drain(self, id):
        self.events.append((self.now, "drain", id))
        self.set(id, state="draining")

    def end(self, id):
        self.events.append((self.now, "end", id))
        self.workers.pop(id, None)


def test_a_dead_worker_keeps_its_id_and_gets_a_new_address():
    world = Simulation(Pool("w", 2, 2, SHAPE))
    before = world.supervisor.roster()
    del world.workers["w-0"]
    world.run(10)
    after = world.supervisor.roster()
    assert world.states() == {"w-0": "ready", "w-1": "ready"} and after[1] == before[1] and after[0] != before[0]


def test_restarts_back_off_until_a_worker_has_lasted():
    world = Simulation(Pool("w", 1, 1, SHAPE))

    def delay():
        del world.workers["w-0"]
        while "w-0" not in world.workers:
            world.run(1)
        return world.times("start")[-1] - world.times("end")[-1]

    assert [delay() for _ in range(11)] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    world.run(310)
    assert delay() == 1


@pytest.mark.parametrize("state", ["failed", "stalled", "paused"])
def test_a_stuck_worker_is_replaced_unless_it_recovers(state):
    world = Simulation(Pool("w", 2, 2, SHAPE))
    world.set("w-0", state=state), world.set("w-1", state=state)
    world.run(PATIENCE_SECONDS - 1)
    world.set("w-1", state="ready")
    world.run(10)
    assert [id for _, action, id in world.events if action == "end"] == ["w-0"]
    assert set(world.states().values()) == {"ready"}


def test_a_worker_that_an_operator_drained_stays_until_its_process_ends():
    world = Simulation(Pool("w", 1, 1, SHAPE))
    world.drain("w-0")
    world.run(1000)
    assert world.states() == {"w-0": "drained"}
    del world.workers["w-0"]
    world.run(10)
    assert world.states() == {"w-0": "ready"}


def test_a_pool_grows_within_its_bound_and_drains_the_idlest_to_shrink():
    world = Simulation(Pool("w", 1, 3, SHAPE))
    world.queued = 100
    for _ in range(30):
        for id in world.workers:
            world.set(id, active_requests=8, batch_size=8)
        world.run(1)
    assert len(world.workers) == 3

    world.queued = 0
    for id, active in zip(world.workers, (1, 2, 1), strict=True):
        world.set(id, active_requests=active, batch_size=1)
    world.run(25)
    assert world.states() == {"w-0": "draining", "w-1": "ready", "w-2": "draining"} and not world.times("end")
    world.set("w-0", active_requests=0)
    world.run(5)
    assert world.states() == {"w-1": "ready", "w-2": "draining"}
    world.run(DRAIN_SECONDS)
    assert list(world.workers) == [worker.id for worker in world.supervisor.roster()] == ["w-1"]


@pytest.mark.parametrize("new", [Pool("w", 3, 3, replace(SHAPE, max_requests=4)), Pool("other", 3, 3, SHAPE)])
def test_a_change_of_groups_takes_one_worker_out_at_a_time(new):
    world = Simulation(Pool("w", 3, 3, SHAPE))
    world.pools = [new]
    for _ in range(60):
        world.run(1)
        assert sum(status.state == "ready" for status, _ in world.workers.values()) >= 2
    assert len(world.times("drain")) == 3
    assert [(member.pool, member.shape) for member in world.supervisor.members] == [(new.name, new.shape)] * 3


def test_a_new_controller_adopts_the_workers_of_the_last():
    world = Simulation(Pool("w", 2, 2, SHAPE))
    roster, events = world.supervisor.roster(), list(world.events)
    members = [Member(member.id, member.pool, member.shape, member.address) for member in world.supervisor.members]
    world.supervisor = Supervisor(world, world.new_id, members)
    assert world.supervisor.roster() == roster
    world.run(100)
    assert (world.supervisor.roster(), world.events) == (roster, events)


def identity(key="key", **settings):
    return Identity.of(ClusterConfig("demo", ray_address=Address("head", 6379), **settings), Secrets(key))


@pytest.mark.parametrize(
    ("asked", "has_served", "outcome"),
    [
        (identity(revision=5, port=1, max_queue=2), True, Step.ATTACH),
        (identity(revision=4, max_requests=9), True, Step.ATTACH),
        (identity(revision=6, max_requests=9), True, Step.UPDATE),
        (identity(revision=6, max_context=9), True, Step.REPLACE),
        (identity(revision=6, key="new"), True, Step.REPLACE),
        (identity(revision=5, max_context=9), False, Step.REPLACE),
        (identity(revision=5, max_requests=9), True, "in max_requests: give --revision 6"),
        (identity(revision=4, key="old"), False, "in cluster_key: give --revision 6"),
    ],
)
def test_a_gateway_that_finds_a_deployment(asked, has_served, outcome):
    if isinstance(outcome, Step):
        assert next_step(asked, identity(revision=5), has_served) is outcome
    else:
        with pytest.raises(SetupError, match=outcome):
            next_step(asked, identity(revision=5), has_served)
