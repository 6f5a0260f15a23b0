import os

# Tests run side by side, and tiny models gain nothing from threads. torch reads this when it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
