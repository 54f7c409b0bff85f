"""Random shapes, dtypes, options and meshes, against NumPy in float64 and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxce
from tests.losses import oracle
from tests.meshes import MODES, run
from tests.tables import EXHAUSTIVE

NAMES = {"class_axis_name": "model", "batch_axis_name": "data"}
ROW_EXTRAS = ["logsumexp", "entropy", "prediction"]
HEAD_FIELDS = ("logits", "hidden", "kernel", "bias", "a", "b")


class RandomCall:
    """The arguments of one call, drawn from a seed, with a spec for each array.

    Each device has one of `rows` on the first token axis, and each option is there by `chance`.
    An array of the head called "student" has a name such as "student.kernel".
    """

    def __init__(self, op, seed, rows=(1, 3, 5), chance=0.5):
        self.op, self.chance = op, chance
        self.rng = np.random.default_rng([seed, *op.encode()])
        self.mesh = self.pick((2, 4), (2, 4), (4, 2), (1, 8), (2, 1))
        self.tokens = (self.mesh[0] * self.pick(*rows), *self.pick((), (3,), (2, 2)))
        self.columns = self.mesh[1] * self.pick(2, 3, 5)
        self.real = self.pick(self.columns, max(2, self.columns - self.pick(1, 4)))
        self.by_class = P("data", *[None] * (len(self.tokens) - 1), "model")
        self.arrays, self.specs, self.static = {}, {}, {"num_classes": self.real}
        self.heads, self.extras = [], ()
        self.add("soft_cap", 4, chance=chance)
        if self.rng.random() < 0.5:
            self.add("temperature", 0.7, chance=chance)
        else:
            self.add_per_token("temperature", lambda s: self.rng.uniform(0.7, 2, s), chance)

    def pick(self, *values):
        return values[self.rng.integers(len(values))]

    def add(self, name, value, spec=(), chance=1.0, dtype=np.float32):
        if self.rng.random() < chance:
            self.arrays[name], self.specs[name] = np.asarray(value).astype(dtype), P(*spec)

    def add_per_token(self, name, draw, chance, dtype=np.float32):
        shape = self.pick(self.tokens, self.tokens[:1] + (1,) * (len(self.tokens) - 1))
        self.add(name, draw(shape), ["data"], chance, dtype)

    def add_head(self, head, lazy, features=3, columns=None):
        self.heads.append(head)
        columns, normal = columns or self.columns, self.rng.normal
        dtype = self.pick(np.float32, np.float32, jnp.bfloat16)
        add = functools.partial(self.add, dtype=dtype)
        if not lazy:
            add(f"{head}.logits", 3 * normal(size=(*self.tokens, columns)), self.by_class)
            return
        add(f"{head}.hidden", normal(size=(*self.tokens, features)), ["data"])
        add(f"{head}.kernel", normal(size=(features, columns)), [None, "model"])
        add(f"{head}.bias", normal(size=columns), ["model"], 0.5)
        # In bfloat16, `hidden @ a` is rounded again, which the definition does not model.
        if dtype == np.float32 and self.rng.random() < self.chance:
            add(f"{head}.a", normal(size=(features, 2)) / 2)
            add(f"{head}.b", normal(size=(2, columns)) / 2, [None, "model"])

    def add_indices(self, name, shape, ignored, dtype=np.int32):
        ids = self.rng.integers(self.real, size=shape)
        self.add(name, np.where(self.rng.random(shape) < 0.4, ignored, ids), ["data"], dtype=dtype)

    def add_mask(self):
        self.add_per_token("mask", lambda s: self.rng.random(s) < 0.7, 0.4, bool)

    def add_reduction(self, *reductions):
        rng = self.rng
        self.static["reduction"] = self.pick(*reductions or ("none", "sum", "mean"))
        self.add_per_token("weights", lambda s: rng.uniform(0.5, 2, s) * (rng.random(s) < 0.8), 0.5)
        self.add_mask()

    def add_extras(self, offered):
        self.extras = tuple(name for name in offered if self.rng.random() < 0.4)

    def arguments(self, arrays, lazy_logits):
        """`arrays` with each head's in one argument, which `lazy_logits` makes."""
        arguments = {name: x for name, x in arrays.items() if "." not in name}
        for head in self.heads:
            logits, *fields, a, b = (arrays.get(f"{head}.{field}") for field in HEAD_FIELDS)
            low_rank = None if a is None else (a, b)
            arguments[head] = lazy_logits(*fields, low_rank=low_rank) if logits is None else logits
        return arguments | self.static


def dense_logits(hidden, kernel, bias, low_rank):
    kernel = kernel if low_rank is None else kernel + low_rank[0] @ low_rank[1]
    return hidden @ kernel + (0 if bias is None else bias)


def check(call, definition, mode, *, training, **how):
    """A `training` step differentiates only the value, and only to the first head."""
    arrays, extras = call.arrays, call.extras
    floats = [name for name, x in arrays.items() if x.dtype.kind not in "ib"]
    exact = {name: x.astype(np.float64) if name in floats else x for name, x in arrays.items()}

    def defined(arrays):
        return definition(**call.arguments(arrays, dense_logits))

    expected = defined(exact)
    wanted = [name for name in floats if not training or name.startswith(f"{call.heads[0]}.")]
    through = ["value"] + [name for name in extras if name != "prediction" and not training]
    cotangents = {n: np.float32(call.rng.normal(size=np.shape(expected[n]))) for n in through}
    returned = ["value", "ids"] if call.op == "top_k" else ["value"]

    def op(arrays, **names):
        arguments = call.arguments(arrays, jaxce.LazyLogits)
        result = getattr(jaxce, call.op)(**arguments, extras=extras, **how, **names)
        main, others = result if extras else (result, None)
        results = dict(zip(returned, jax.tree.leaves(main), strict=True))
        return results | {name: getattr(others, name) for name in extras}

    def score(results):
        return sum((results[name] * cotangents[name]).sum() for name in through)

    def with_gradients(function):
        def scored(chosen, arrays):
            results = function(arrays | chosen)
            return score(results), results

        return jax.jit(lambda a: jax.grad(scored, has_aux=True)({n: a[n] for n in wanted}, a))

    out_specs = {n: P("data") if np.ndim(expected[n]) else P() for n in (*returned, *extras)}
    out_specs |= {"softmax": call.by_class} if "softmax" in extras else {}
    gradients, results = run(
        mode,
        op,
        (arrays,),
        (call.specs,),
        out_specs,
        NAMES,
        transform=with_gradients,
        shape=call.mesh,
    )

    assert results["value"].dtype == np.float32
    for name, value in results.items():
        np.testing.assert_allclose(value, expected[name], rtol=2e-5, atol=2e-5, err_msg=name)
    for name, got in gradients.items():
        want = oracle.gradient(lambda arrays: score(defined(arrays)), exact, name)
        # bfloat16 keeps 8 bits of a gradient, and of the logits' gradient that enters a product.
        tolerance = 2**-6 if got.dtype == jnp.bfloat16 else 5e-5
        assert got.dtype == arrays[name].dtype
        np.testing.assert_allclose(
            got.astype(np.float64),
            want,
            atol=tolerance * max(np.abs(want).max(), 0.1),
            err_msg=name,
        )


def cross_entropy(seed, lazy, reductions=(), **ranges):
    call = RandomCall("softmax_cross_entropy", seed, **ranges)
    rng, columns, real = call.rng, call.columns, call.real
    call.add_head("logits", lazy)
    if lazy or rng.random() < 0.65:
        call.static["ignore_index"] = ignored = call.pick(-100, -1, 1)
        call.add_indices("labels", call.tokens, ignored, call.pick(np.int32, np.int8))
    else:
        call.add("labels", rng.random((*call.tokens, columns)) / 4, call.by_class)
    call.add_reduction(*reductions)
    for name in ("class_weights", "prior"):
        length, spec = call.pick((columns, ["model"]), (columns, []), (real, []))
        value = rng.uniform(0.5, 2, length) / (real if name == "prior" else 1)
        call.add(name, value, spec, call.chance)
    call.add("label_smoothing", 0.2, chance=call.chance)
    call.add("z_loss", 0.01, chance=call.chance)
    call.add_extras([*ROW_EXTRAS, "total_weight"] + ["softmax"] * (not lazy))
    return call, oracle.softmax_loss


def distillation(seed, mode):
    call = RandomCall("distillation_loss", seed)
    lazy = call.pick((True, True), (True, True), (True, False), (False, True), (False, False))
    wider = 0 if mode == "manual" else call.mesh[1] * call.pick(0, 0, 1)
    widths = call.rng.permutation([call.columns, call.columns + wider])
    call.add_head("student", lazy[0], 3, widths[0])
    call.add_head("teacher", lazy[1], 2, widths[1])
    call.static["divergence"] = ("kl", "reverse_kl", "jsd")[seed % 3]
    call.add_reduction()
    for name, value in {"beta": 0.3, "soft_weight": 1.5, "teacher_soft_cap": 3}.items():
        call.add(name, value, chance=0.5)
    if labelled := call.rng.random() < 0.6:
        call.add_indices("labels", call.tokens, -100)
        call.add("hard_weight", 0.4, chance=0.7)
    call.add_extras([*ROW_EXTRAS, "total_weight", "divergence"] + ["cross_entropy"] * labelled)
    return call, oracle.distillation_loss


def log_probs(seed, mode):
    call = RandomCall("log_probs", seed)
    call.add_head("logits", lazy=seed % 3 > 0)
    shape = (*call.tokens, call.pick(1, 1, 2, 7))
    call.add_indices("ids", shape, call.pick(-100, oracle.NO_CLASS))
    call.add_extras(ROW_EXTRAS)
    return call, oracle.log_probs


def top_k(seed, mode):
    call = RandomCall("top_k", seed)
    call.add_head("logits", lazy=seed % 3 > 0)
    if "logits.logits" in call.arrays:  # Finite differences must not break a tie in bfloat16.
        call.arrays["logits.logits"] = np.float32(
            call.rng.normal(size=(*call.tokens, call.columns))
        )
    call.static["k"] = min(call.pick(1, 2, 6, 100), call.real)
    call.add_mask()
    call.add_extras(ROW_EXTRAS)
    return call, oracle.top_k


def seeds(first):
    """Five seeds in a row take the five modes."""
    return range(first, first + (15 if EXHAUSTIVE else 5))


def mode_of(seed):
    return MODES[seed % len(MODES)]


def chunk_size_of(seed):
    return (2, None, 4, 1000)[seed // 2 % 4]


@pytest.mark.parametrize("seed", seeds(0))
def test_cross_entropy_on_an_array(seed):
    check(*cross_entropy(seed, lazy=False), mode_of(seed), training=seed % 2)


@pytest.mark.parametrize("seed", seeds(20))
def test_cross_entropy_on_lazy_logits(seed):
    call = cross_entropy(seed, lazy=True)
    check(*call, mode_of(seed), training=seed % 2, chunk_size=chunk_size_of(seed))


@pytest.mark.parametrize("seed", seeds(100))
def test_a_reduced_training_step_over_several_chunks(seed):
    """The path that forms its gradients in the forward pass, with few options and with many."""
    call = cross_entropy(seed, True, ("sum", "mean"), rows=(5, 7), chance=(0, 0.2, 0.6)[seed % 3])
    check(*call, mode_of(seed), training=True, chunk_size=2)


@pytest.mark.parametrize("seed", seeds(0))
@pytest.mark.parametrize("draw", [distillation, log_probs, top_k])
def test_other_ops(draw, seed):
    mode = mode_of(seed)
    check(*draw(seed, mode), mode, training=seed % 2, chunk_size=chunk_size_of(seed))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("draw", [False, True, distillation, log_probs, top_k])
def test_reference(draw, seed):
    mode = ("no mesh", "explicit", "auto")[seed]
    call = draw(seed, mode) if callable(draw) else cross_entropy(seed, lazy=draw)
    check(*call, mode, training=seed % 2, implementation="reference")
