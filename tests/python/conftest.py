import os
from collections import Counter

import pytest
import torch

import kvtier

pytest.register_assert_rewrite("host_client", "host_support")
from host_support import Machine  # noqa: E402

torch.set_num_threads(1)  # threads that spin are very slow on a busy machine
# With CUDA's default of 8 hardware queues, a held stream can hold up an unrelated one.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} {reason}")


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    if request.param != "cpu":
        return request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    assert "cuda:0" in kvtier.devices(), "PyTorch sees a GPU, but kvtier was built without CUDA"
    return "cuda:0"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def machine():
    with Machine() as machine:
        yield machine
