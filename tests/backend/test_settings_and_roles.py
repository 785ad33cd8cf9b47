import numpy as np
import pytest
from support import assert_same_bits, run_python

import nnops
from nnops import backend as K
from nnops import settings


def test_the_environment_is_read_and_no_framework_is_imported():
    code = """
        import sys, nnops
        from nnops import backend as K, nnet
        print(*vars(nnops.settings.current()).values(), K.variable(1.0).dtype)
        print(sorted({"tensorflow", "torch", "keras", "dill", "rich"} & set(sys.modules)))
    """
    printed = run_python(code, NNOPS=" GPU, float64,seed=7,engine=exact,threads=3,")
    assert printed.splitlines() == ["gpu float64 7 exact 3 False float64", "[]"]


@pytest.mark.parametrize("text", ["tpu", "seed=x", "engine=jax", "threads=0", "color=red", "seed"])
def test_unknown_words_are_errors(text):
    with pytest.raises(nnops.ArgumentError, match="NNOPS"):
        settings.parse(text)


def test_a_refused_change_changes_nothing():
    before = settings.current()
    with pytest.raises(ValueError, match="engine must be one of"):
        nnops.configure(seed=1, engine="jax")
    assert settings.current() == before


def test_a_seed_repeats_initial_values():
    def draw():
        nnops.configure(seed=3)
        return K.initializers.glorot_uniform((4, 5)), settings.randint()

    (a, first), (b, second) = draw(), draw()
    assert_same_bits(a, b)
    assert first == second


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("glorot_uniform", 2 / 1800),
        ("glorot_normal", 2 / 1800),
        ("he_uniform", 2 / 600),
        ("he_normal", 2 / 600),
    ],
)
def test_initializer_variances(name, variance):
    assert getattr(K.initializers, name)((3, 2, 100, 200)).var() == pytest.approx(
        variance, rel=0.02
    )


def test_initializers_can_fix_their_arguments():
    assert K.initializers.constant(2.0)((2,)).tolist() == [2, 2]
    q = K.initializers.orthogonal(gain=2.0)((3, 7))
    np.testing.assert_allclose(q @ q.T, 4 * np.eye(3), atol=1e-5)


def test_initializers_tell_a_shape_from_a_value():
    assert K.initializers.uniform(np.array([2, 3])).shape == (2, 3)
    assert K.initializers.glorot_uniform(shape=5).shape == (5,)
    assert K.initializers.he_normal((0, 2)).shape == (0, 2)
    assert K.initializers.constant([1.0, 2.0])((2,)).tolist() == [1, 2]
    with pytest.raises(nnops.ShapeError, match="known sizes"):
        K.initializers.uniform((None, 2))


@pytest.mark.parametrize("init", [K.initializers.normal(seed=1), K.random_normal])
def test_each_gate_gets_its_own_draw(init):
    weights, _ = K.init_rnn(2, 2, num_gates="lstm", W_init=init)
    assert len({value.tobytes() for value in K.get_value(weights)}) == 8


def test_roles_form_a_hierarchy():
    class Gate(K.role.Weight):
        pass

    v = K.variable(1.0, roles=K.role.Parameter)
    K.role.add_roles(v, [Gate, K.role.Weight])
    assert K.role.get_roles(v) == (Gate,)
    assert K.role.has_roles(v, [K.role.Bias, K.role.Weight])
    assert not K.role.has_roles(v, [K.role.Bias, K.role.Weight], match_all=True)
    assert not K.role.has_roles(v, K.role.Weight, exact=True)
    with pytest.raises(TypeError, match="role class"):
        K.role.add_roles(v, "Weight")


V2 = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = r"41 35 0:31 /my\040pod /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"


def v1_limit(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    "groups, mounts, limits, expected",
    [
        ("0::/", V2, {"cpu.max": "150000 100000"}, 2),
        ("0::/", V2, {"cpu.max": "5000 100000"}, 1),
        ("0::/", V2, {"cpu.max": "max 100000"}, None),
        ("0::/a/b/c", V2, {"a/cpu.max": "3 1", "a/b/cpu.max": "8 1", "a/b/c/cpu.max": "max 1"}, 3),
        ("0::/a", V2, {"a/cpu.max": "4 1", "other/cpu.max": "1 1"}, 4),
        ("3:cpu,cpuacct:/my pod\n2:cpuset:/x", V1, v1_limit("cpu,cpuacct", "400000"), 4),
        ("3:cpu,cpuacct:/my pod", V1, v1_limit("cpu,cpuacct", "-1"), None),
        (
            "3:cpu,cpuacct:/my pod/job\n0::/",
            f"{V2}\n{V1}",
            v1_limit("cpu,cpuacct/job", "200000"),
            2,
        ),
        (None, None, {}, None),
    ],
)
def test_the_cpu_quota_of_a_container(tmp_path, groups, mounts, limits, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    contents |= {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts} if groups else {}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert nnops.cpus.quota(str(tmp_path)) == expected


@pytest.mark.parametrize("cpus, quota, expected", [(1920, None, 1024), (64, 3, 3), (2, 8, 2)])
def test_the_default_thread_count(monkeypatch, cpus, quota, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(cpus)), raising=False)
    monkeypatch.setattr(nnops.cpus, "quota", lambda: quota)
    assert nnops.settings.Settings().threads == expected
