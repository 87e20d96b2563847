import gc
import os
import signal
import tempfile

from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers that share cores would each spin a pool of threads
os.environ.setdefault("RAY_worker_niceness", "0")  # by default Ray's workers starve beside any other work
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
if "CANTER_CACHE_DIR" not in os.environ:  # the suite neither reads nor fills the user's own code cache
    _cache = tempfile.TemporaryDirectory(prefix="canter-test-cache-")
    os.environ["CANTER_CACHE_DIR"] = _cache.name

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored

_common = dict(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", max_examples=25, derandomize=True, **_common)
settings.register_profile("long", max_examples=1000, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# No library reports on the tests, or reaches its own servers.
os.environ.update(ORT_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", DO_NOT_TRACK="true")


def pytest_collection():
    """The imports make millions of lasting objects, which the garbage collector would search again and again."""
    gc.disable()


def pytest_collection_finish():
    gc.collect()
    gc.freeze()
    gc.enable()
