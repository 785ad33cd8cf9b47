import ctypes.util

import pytest
from support import require_engine


@pytest.fixture(autouse=True)
def on_exact(fresh_settings):
    require_engine("exact")


@pytest.fixture
def restores_float_mode():
    if not ctypes.util.find_library("m"):
        pytest.skip("sets the mode through libm")
    libm, environment = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    yield
    libm.fesetenv(environment)
