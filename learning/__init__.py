"""Data, models and the one training loop. Exports load on first use, so importing is instant."""

import os

import lazy_loader

# Flower and Ray contact outside hosts unless told not to, and read some of these on import.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled://",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
)
# Keeps Ray on loopback. A cluster of several machines has to override it.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
