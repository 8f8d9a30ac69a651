"""The heaviest tests have a smaller form. ADAMK_TEST_ALL_PRESETS=1, which CI sets, runs them at full size."""

import os

FULL_SIZE = bool(os.environ.get("ADAMK_TEST_ALL_PRESETS"))
