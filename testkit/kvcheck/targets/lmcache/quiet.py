"""Making LMCache report to nobody. Import this before anything else of LMCache's."""

import os

os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1", LMCACHE_REQUEST_TELEMETRY_TYPE="noop")
os.environ.update(LMCACHE_DISABLE_BANNER="1", LMCACHE_COORDINATOR_URL="")
os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")
