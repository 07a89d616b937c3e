"""Ray's own command, but able to add a node to a cluster that stays on loopback.

One setting both keeps Ray on 127.0.0.1 and makes `ray start --address` refuse to run. This lifts only the refusal.
"""

from types import SimpleNamespace

from ray.scripts import scripts

if __name__ == "__main__":
    lifted = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
    scripts.ray_constants = SimpleNamespace(**lifted)  # type: ignore[assignment]
    scripts.main()
