import pytest

from detector.errors import RunError
from detector.runtime.faults import explained_faults
from detector.runtime.watchdog import Watchdog


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (RuntimeError("Couldn't open shared file mapping: <torch_1_2_0>, error code: <1455>"), "paging file"),
        (OSError('[WinError 1455] Error loading "cudnn64_9.dll"'), "paging file"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
            "accumulate",
        ),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), "accumulate"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "accumulate"),
    ],
)
def test_every_lack_of_memory_gets_its_remedy(error, remedy):
    with pytest.raises(RunError, match=remedy), explained_faults(Watchdog(1)):
        raise error
