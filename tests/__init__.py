import gc
import os

# Tests run side by side, and tiny models gain nothing from threads. Where a test asks for some, they must not spin
# on the cores of the other tests. torch reads both when it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Tests build, copy and trace networks by the thousand. At its default pace the collector takes a tenth of their time.
gc.set_threshold(50_000)
