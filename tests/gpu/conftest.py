import pytest

import nnops
from nnops.engines.exact import cuda


def use_gpu(engine):
    framework = pytest.importorskip(engine)
    if engine == "torch":
        present = framework.cuda.is_available()
    else:
        present = framework.config.list_physical_devices("GPU")
    if not present:
        pytest.skip(f"{engine} sees no GPU")
    nnops.configure(engine=engine, device="gpu")
    return engine


@pytest.fixture(params=["tensorflow", "torch"])
def gpu_engine(request):
    """Each engine that sees a GPU, set as the default."""
    return use_gpu(request.param)


@pytest.fixture
def torch_gpu():
    return use_gpu("torch")


@pytest.fixture
def exact_gpu():
    if reason := cuda.obstacle():
        pytest.skip(reason)
    nnops.configure(engine="exact", device="gpu")
