import os

from hypothesis import HealthCheck, settings

# Two threads exercise the parallel loops on any machine.
os.environ.setdefault("TVM_NUM_THREADS", "2")

# EXAMPLES=2000 makes a long run, with fresh seeds.
settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("EXAMPLES", 20)),
    derandomize="EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
