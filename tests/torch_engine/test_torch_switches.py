"""PyTorch's precision switches inherit from one another, and still do after a step."""

import itertools

import pytest

torch = pytest.importorskip("torch")

import nnops  # noqa: E402
from nnops.engines.torch import flags  # noqa: E402

read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
OPS = ("matmul", "conv", "rnn")
VALUES = ("none", "ieee", "tf32")


def responses(backend):
    """What the switches read now, and as each one above them changes."""
    found = [[read(backend, op) for op in ("all", *OPS)]]
    for parent, value in itertools.product(("generic", backend), (*VALUES, "none")):
        write(parent, "all", value)
        found.append([read(backend, op) for op in ("all", *OPS)])
    return found


@pytest.mark.parametrize(
    "backend, wanted", [("mkldnn", "ieee"), ("cuda", "ieee"), ("cuda", "tf32")]
)
def test_every_switch_is_put_back_with_its_inheritance(backend, wanted):
    switches = [("generic", "all"), (backend, "all"), (backend, "matmul")]
    try:
        for values in itertools.product(VALUES, repeat=3):
            outcomes = []
            for has_step in (False, True):
                for switch, value in zip(switches, values, strict=True):
                    write(*switch, value)
                if has_step:
                    with (
                        flags.arithmetic(torch.device("cpu"), False),
                        flags._precision(backend, wanted),
                    ):
                        assert {read(backend, op) for op in OPS} - {"none"} <= {wanted}
                outcomes.append(responses(backend))
            assert outcomes[0] == outcomes[1], values
    finally:
        for switch in switches:
            write(*switch, "none")


def test_pytorchs_own_thread_count_is_held_to_the_quota(monkeypatch):
    monkeypatch.setattr(nnops.cpus, "quota", lambda: 1)
    nnops.configure(threads=1)
    before = torch.get_num_threads()
    with flags.arithmetic(torch.device("cpu"), False):
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == before
