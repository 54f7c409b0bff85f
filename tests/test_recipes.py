"""Runs the functions of docs/recipes.md, and compares them with formulas on whole logits."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxce
from tests import meshes
from tests.meshes import make_mesh, put
from tests.test_examples import BLOCK, ROOT

B, T, D, V, K = 4, 6, 8, 21, 5
WIDTH = 24  # With padding, so that four shards divide it.
ROWS, COLUMNS = P("data"), P(None, "model")

# Compiling is nearly all of these tests' time, and this skips the tuning of the machine code.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

rng = np.random.default_rng(0)
HIDDEN = rng.normal(size=(B, T, D)).astype("float32")
KERNEL = rng.normal(size=(D, WIDTH)).astype("float32") / 2
TEACHER = rng.normal(size=(B, T, V)).astype("float32") * 2
TOKENS = rng.integers(V, size=(B, T + 1))
LABELS = TOKENS[:, 1:]
MASK = rng.random((B, T)) < 0.7
TEMPERATURE = rng.uniform(0.5, 1.5, (B, 1)).astype("float32")
PADDED_LABELS = np.where(MASK, LABELS, -100)
ADVANTAGES = np.array([[1.0], [-0.5], [0.0], [0.3]], "float32")


@pytest.fixture(scope="module")
def page():
    path, namespace = ROOT / "docs" / "recipes.md", {}
    for block in BLOCK.findall(path.read_text("utf-8")):
        exec(block, namespace)
    return types.SimpleNamespace(**namespace)


def run(function, *arguments):
    """Calls `function` under `jit`, with each `(value, spec)` placed on an Explicit mesh.

    Of all the modes, that is the one that accepts the least of a recipe's own `jnp` code.
    """
    values, specs = zip(*arguments, strict=True)
    with jax.set_mesh(mesh := make_mesh()):
        return jax.device_get(jit(function)(*put(mesh, values, specs)))


def check(recipe, formula, *arrays, has_aux=False):
    """Compares `recipe(lazy logits, *arrays)` with `formula(whole logits)`, and their gradients.

    With `has_aux`, both also return metrics, which are compared too.
    """

    def ours(kernel, hidden, *arrays):
        return recipe(jaxce.LazyLogits(hidden, kernel, num_classes=V), *arrays)

    def plain(kernel, hidden):
        return formula(hidden @ kernel[:, :V])

    arguments = (KERNEL, COLUMNS), (HIDDEN, ROWS), *((x, ROWS) for x in arrays)
    step = functools.partial(jax.value_and_grad, argnums=(0, 1), has_aux=has_aux)
    assert_close(run(step(ours), *arguments), jit(step(plain))(KERNEL, HIDDEN))


def assert_close(actual, expected):
    def compare(a, b):
        # Both sides are float32, and add up some hundred terms in different orders.
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def cross_entropy(logits, labels=LABELS):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def log_softmax(x):
    x = np.asarray(x, np.float64)
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def best_ids(logits, k):
    return np.argsort(-logits, -1, kind="stable")[..., :k]


def as_set(ids):
    """Whether each class is among a token's ids."""
    return (ids[..., None] == np.arange(V)).any(-2)


def temporaries(function, *shapes):
    return jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes


def test_fine_tuning_scores_the_answers_alone(page):
    prompts, lengths = np.array([5, 2, 3, 1]), np.array([7, 4, 7, 6])

    def formula(logits):
        losses = cross_entropy(logits)
        answers = [losses[i, prompts[i] - 1 : lengths[i] - 1] for i in range(B)]
        return jnp.concatenate(answers).mean()

    check(page.fine_tuning_loss, formula, TOKENS, prompts, lengths)


def test_accumulation_gives_the_mean_of_the_whole_batch(page):
    assert MASK[:2].sum() != MASK[2:].sum()  # Or the mean of the two means would do.
    steps = tuple(x.reshape(2, B // 2, *x.shape[1:]) for x in (HIDDEN, LABELS, MASK))
    actual = run(page.accumulate, (KERNEL, COLUMNS), (steps, P(None, "data")))
    plain = jax.value_and_grad(lambda kernel: cross_entropy(HIDDEN @ kernel).mean(where=MASK))
    assert_close(actual, jit(plain)(KERNEL))


def test_a_tied_table_gets_the_gradient_of_both_uses(page):
    def plain(table):
        return cross_entropy(jnp.tanh(table[TOKENS[:, :-1]]) @ table[:V].T).mean()

    ours = jax.value_and_grad(lambda table, tokens: page.tied_loss(table, tokens, V))
    expected = jit(jax.value_and_grad(plain))(KERNEL.T)
    assert_close(run(ours, (KERNEL.T, P("model")), (TOKENS, ROWS)), expected)
    assert_close(jit(ours)(KERNEL.T, TOKENS), expected)  # The lookup also works with no mesh.


def test_lora_has_the_gradients_of_the_merged_kernel(page):
    adapter = HIDDEN[0, :2].T / 8, KERNEL[:2, ::-1]

    def plain(adapter):
        return cross_entropy(HIDDEN @ (KERNEL + 16 / 2 * adapter[0] @ adapter[1])).mean()

    arguments = (adapter, (P(), COLUMNS)), (HIDDEN, ROWS), (KERNEL, COLUMNS), (LABELS, ROWS)
    actual = run(jax.value_and_grad(page.lora_loss), *arguments)
    assert_close(actual, jit(jax.value_and_grad(plain))(adapter))


def separate_predictions(loss, hiddens, kernel, tokens, factors):
    return sum(
        factor * loss(hidden[:, :-ahead], kernel, tokens[:, ahead:])
        for ahead, (hidden, factor) in enumerate(zip(hiddens, factors, strict=True), start=1)
    )


def test_multi_token_prediction_weighs_the_mean_of_each_depth(page):
    hiddens, factors = [HIDDEN, HIDDEN[::-1], -HIDDEN], (1.0, 0.3, 0.1)

    def mean(hidden, kernel, labels):
        return cross_entropy(hidden @ kernel, labels).mean()

    ours = jax.value_and_grad(lambda *args: page.multi_token_loss(*args, factors), (0, 1))
    plain = jax.value_and_grad(lambda *args: separate_predictions(mean, *args, factors), (0, 1))
    actual = run(ours, (hiddens, ROWS), (KERNEL, COLUMNS), (LABELS, ROWS))
    assert_close(actual, jit(plain)(hiddens, KERNEL, LABELS))


def test_one_stacked_call_needs_less_memory_than_four(page):
    """At the sizes that the page quotes."""
    hiddens = [jax.ShapeDtypeStruct((4, 1024, 256), "float32")] * 4
    kernel = jax.ShapeDtypeStruct((256, 32_768), "float32")
    tokens, factors = jax.ShapeDtypeStruct((4, 1024), "int32"), (1.0, 0.5, 0.25, 0.125)

    def mean(*args):
        return jaxce.linear_cross_entropy(*args, reduction="mean")

    def needs(loss):
        step = jax.value_and_grad(lambda *args: loss(*args, factors), (0, 1))
        with jax.default_device(jax.devices("cpu")[0]):
            return temporaries(step, hiddens, kernel, tokens)

    stacked, four = needs(page.multi_token_loss), needs(lambda *a: separate_predictions(mean, *a))
    assert four - stacked > 2 * kernel.size * 4  # It saves at least two kernel gradients.


def masked_mean(loss, **metrics):
    return loss.mean(where=MASK), {name: x * MASK for name, x in metrics.items()}


def test_distillation_mixes_the_kl_and_the_hard_loss_and_logs_the_teachers(page):
    def formula(logits):
        kl = optax.kl_divergence(jax.nn.log_softmax(logits / 2), jax.nn.softmax(TEACHER / 2))
        hard = cross_entropy(logits)
        loss = 0.9 * 4 * kl + 0.1 * hard
        return masked_mean(loss, kl=kl, hard=hard, teacher=cross_entropy(TEACHER))

    def recipe(student, teacher, *rows):
        teacher = jaxce.LazyLogits(teacher, np.eye(V, WIDTH, dtype="float32"), num_classes=V)
        return page.distill(student, teacher, *rows)

    check(recipe, formula, TEACHER, PADDED_LABELS, MASK, has_aux=True)


@pytest.mark.parametrize("bucket", [True, False])
def test_distillation_from_a_stored_top_k(page, bucket):
    log_p, ids = log_softmax(TEACHER), best_ids(TEACHER, K)
    ids[1, :, -1] = ids[1, :, 0]  # A repeat counts once.
    stored = np.take_along_axis(log_p, ids, -1).astype("float32")
    ids[0, :, -2:] = -100
    in_set, p = as_set(ids), np.exp(log_p)
    rest = p.sum(-1, where=~in_set)

    def formula(logits):
        if bucket:
            log_q = jax.nn.log_softmax(logits)
            kl = (p * (log_p - log_q)).sum(-1, where=in_set)
            kl += rest * (np.log(rest) - jax.nn.logsumexp(log_q, -1, where=~in_set))
        else:
            log_q = jax.nn.log_softmax(jnp.where(in_set, logits, -1e4))
            kl = optax.kl_divergence(log_q, p * in_set / (1 - rest[..., None]))
        hard = cross_entropy(logits)
        return masked_mean(0.9 * kl + 0.1 * hard, kl=kl, hard=hard)

    recipe = functools.partial(page.distill_top_k, bucket=bucket)
    check(recipe, formula, stored, ids, PADDED_LABELS, MASK, has_aux=True)


def each_rows_gradient(function, logits, *rows):
    """`function(logits, *rows)` gives a value for each token. This runs on a mesh, by classes."""

    def total(logits):
        values = function(logits, *map(np.asarray, rows))
        return values.sum(), values

    gradient, values = run(jax.grad(total, has_aux=True), (np.float32(logits), COLUMNS))
    return values, gradient


def test_the_bucket_is_exact_for_a_sure_student_and_for_a_repeated_id(page):
    logits = [[16.5, 0, -1, 0], np.log([0.6, 0.35, 0.03, 0.02])]
    stored, ids = np.log(np.float32([[0.5, 0.3, 0.3]] * 2)), [[0, 1, -100], [0, 1, 1]]

    def kl(*args):
        return page.distill_top_k(*args, True)[1]["kl"]

    values, gradient = each_rows_gradient(kl, logits, stored, ids, [0, 0])
    p, q = np.array([0.5, 0.3, 0.2]), np.add.reduceat(np.exp(log_softmax(logits)), [0, 1, 2], 1)
    assert_close(values, np.log(p / q) @ p)
    np.testing.assert_allclose(values, [7.158, 0.139853], rtol=1e-4)  # To the digits given.
    assert_close(gradient[:, 2:].sum(1), np.array([-0.2, -0.15]))


@pytest.mark.parametrize("bucket", [True, False])
def test_a_store_of_every_class_gives_the_full_kl(page, bucket):
    """The bucket is then empty, and the teacher's masked class is stored as -inf."""
    student, teacher = np.array([[0.5, -1, 2, 0]]), np.array([[1, -np.inf, 0, 3]])
    log_p, log_q = log_softmax(teacher), log_softmax(student)

    def kl(x):
        rows = np.float32(log_p), np.arange(4)[None], np.array([0])
        return page.distill_top_k(x, *rows, True, hard_share=0, bucket=bucket)[0]

    loss, gradient = jit(jax.value_and_grad(kl))(student)
    assert_close(loss, (np.exp(log_p) * np.nan_to_num(log_p - log_q)).sum())
    assert_close(gradient, np.exp(log_q) - np.exp(log_p))


def older_log_probs():
    older = log_softmax(0.8 * HIDDEN @ KERNEL[:, :V] / TEMPERATURE[..., None])
    return np.take_along_axis(older, LABELS[..., None], -1)[..., 0] * MASK


def test_dpo(page):
    def recipe(logits, reference, *args):
        return page.dpo_loss(page.token_log_probs(logits, *args), reference)

    def formula(logits):
        change = -cross_entropy(logits / TEMPERATURE[..., None]) - older_log_probs()
        rewards = 0.1 * change.sum(-1, where=MASK)
        return jax.nn.softplus(rewards[1::2] - rewards[::2]).mean()

    check(recipe, formula, older_log_probs(), LABELS, MASK, TEMPERATURE)


@pytest.mark.parametrize(("trained", "products"), [((0, 1), 4), (0, 2)])
def test_the_products_of_dpo(page, trained, products):
    def loss(*head):
        return page.dpo_loss(page.token_log_probs(jaxce.LazyLogits(*head), LABELS, MASK), 0.0)

    lowered = jit(jax.value_and_grad(loss, trained)).lower(HIDDEN, KERNEL)
    assert lowered.as_text().count("stablehlo.dot_general") == products


def test_ppo_clips_and_tokens_of_zero_advantage_keep_their_entropy_bonus(page):
    old = older_log_probs()

    def formula(logits):
        logits /= TEMPERATURE[..., None]
        entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
        ratio = jnp.exp(log_ratio := -cross_entropy(logits) - old)
        gain = jnp.minimum(ratio * ADVANTAGES, ratio.clip(0.8, 1.2) * ADVANTAGES)
        return masked_mean(-gain - 0.01 * entropy, entropy=entropy, log_ratio=log_ratio)

    rows = PADDED_LABELS, np.where(MASK, old, np.nan), ADVANTAGES, MASK, TEMPERATURE
    check(page.ppo_loss, formula, *rows, has_aux=True)


def test_ppo_without_an_old_policy_is_the_policy_gradient(page):
    def ours(x):
        return page.ppo_loss(x, LABELS, None, ADVANTAGES, MASK, bonus=0)[0]

    def plain(x):
        return (ADVANTAGES * cross_entropy(x)).mean(where=MASK)

    assert_close(jit(jax.grad(ours))(TEACHER), jit(jax.grad(plain))(TEACHER))


def test_a_ratio_that_overflows_and_a_forbidden_class_spoil_no_gradient(page):
    row = np.array([0, 1, -np.inf, 2])
    log_ratios, advantages = np.array([98, 98, 98, np.inf, -98, 0]), [1.0, 0, -1, 1, -1, 1]

    def loss(*args):
        return page.ppo_loss(*args, True, bonus=0)[0]

    old = np.float32(log_softmax(row)[0] - log_ratios)
    value, gradient = each_rows_gradient(loss, [row] * 6, [0] * 6, old, advantages)
    assert_close(value, (np.exp(20) - 1.2 - 1.2 + 0.8 - 1) / 6)
    assert not gradient[:5].any()
    assert_close(gradient[5], (np.exp(log_softmax(row)) - [1, 0, 0, 0]) / 6)


@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_the_candidates_are_the_classes_that_the_sampler_keeps(page, mode):
    """The tokens: top-p, a tie at top-k, a low temperature, greedy, too many ties, and masked."""
    row = np.log(np.float32([2, 8, 1, 4, 2, 0.5, 0.25, 0.25]))
    scales, mask = np.float32([1, 1, 1, 1, 0, 1])[:, None], np.arange(6) < 5
    temperature, top_p = np.float32([1, 2, 0.02, 0, 1, 1]), np.float32([0.6, 1, 1, 1, 1, 1])

    def op(scales, kernel, mask, temperature, top_p, **names):
        logits = jaxce.LazyLogits(scales, kernel, **names)
        return page.candidates(logits, 5, mask, temperature, top_k=3, top_p=top_p)

    args, specs = (scales, row[None], mask, temperature, top_p), (ROWS, COLUMNS, *[ROWS] * 3)
    names = {"class_axis_name": "model", "batch_axis_name": "data"}
    ids = meshes.run(mode, op, args, specs, ROWS, names, transform=jit)
    want = [[1, 3], [1, 3, 0, 4], [1, 3, 0, 4], [], [], []]
    assert ids.tolist() == [kept + [-100] * (5 - len(kept)) for kept in want]


def test_actions_are_scored_within_the_samplers_set(page):
    ids = np.where(MASK[..., None], best_ids(TEACHER, K), -100)
    ids[0, :, -2:] = -100
    ids[1, :, -1] = ids[1, :, 1]  # A repeat counts once.
    actions, weights = ids[..., 1], HIDDEN[..., 0]

    def formula(logits):
        logits = jnp.where(as_set(ids), logits / TEMPERATURE[..., None], -1e4)
        return -(weights * cross_entropy(logits, actions.clip(0))).sum(where=MASK)

    def recipe(logits, weights, *args):
        return (weights * page.truncated_log_probs(logits, *args)).sum()

    check(recipe, formula, weights, actions, ids, MASK, TEMPERATURE)


@pytest.mark.parametrize("mode", ["no mesh", "explicit", "auto"])
def test_a_bad_id_gives_nan(page, mode):
    """Of 7 real classes. The tokens are: good, four bad labels, two bad ids, an absent action."""
    labels = np.array([1, -1, -100, 7, 99, 1, 1, 2])
    ids = np.array([[1, -100], [1, -1], [1, -100], [1, 7], [1, 0], [1, -1], [1, 7], [1, 0]])

    def values(hidden, kernel, labels, ids, **names):
        logits = jaxce.LazyLogits(hidden, kernel, num_classes=7, **names)
        ones, stored = jnp.ones_like(labels, float), jnp.full_like(ids, -1, float)
        top_k = page.distill_top_k(logits, stored, ids, labels, True)[1]
        log_ratio = page.ppo_loss(logits, labels, -ones, ones, True)[1]["log_ratio"]
        return {
            "ppo": page.clipped_loss(log_ratio, ones) + page.clipped_loss(log_ratio, -ones),
            "live": page.distill(logits, logits, labels, True)[1]["hard"],
            "hard": top_k["hard"],
            "kl": top_k["kl"],
            "truncated": page.truncated_log_probs(logits, labels, ids, True),
        }

    arrays, specs = (KERNEL[:, 8:16], KERNEL[:, :8], labels, ids), (ROWS, COLUMNS, ROWS, ROWS)
    names = {"class_axis_name": "model", "batch_axis_name": "data"}
    found = meshes.run(mode, values, arrays, specs, ROWS, names, transform=jit)
    expected = {name: [1, 2, 3, 4] for name in ("ppo", "live", "hard")}
    expected |= {"kl": [1, 3, 5, 6], "truncated": [1, 2, 3, 4, 5, 6, 7]}
    assert {name: np.flatnonzero(np.isnan(x)).tolist() for name, x in found.items()} == expected


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(
    ("recipe", "products"), [("ppo_loss", 3), ("distill_top_k", 3), ("distill", 4)]
)
def test_recipes_take_the_dense_codes_products_and_gather_no_logits(page, recipe, products, kind):
    """Dense code takes one product for the logits, one for each gradient, and one for a teacher."""
    mesh, tokens, classes = make_mesh(kind=kind), (2, 64), 16_384

    def array(shape, dtype, spec=ROWS):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    head = array((*tokens, 2), "float32"), array((2, classes), "float32", COLUMNS)
    logits = jaxce.LazyLogits(*head, class_axis_name="model", batch_axis_name="data")
    labels, floats = array(tokens, "int32"), array(tokens, "float32")
    rows = {
        "ppo_loss": (labels, floats, floats),
        "distill_top_k": (array((*tokens, K), "float32"), array((*tokens, K), "int32"), labels),
        "distill": (logits, labels),
    }[recipe]
    step = jit(jax.value_and_grad(getattr(page, recipe), has_aux=True))
    with jax.set_mesh(mesh):
        lowered = step.lower(logits, *rows, array(tokens, "bool"))
    assert lowered.as_text().count("stablehlo.dot_general") == products
    # The kernel's gradient is the largest: a device's logits are 32 times that, or 8 as booleans.
    largest = max(c.bytes for c in jaxce.spmd.collectives(lowered.compile()))
    assert largest < 2 * (4 * 2 * classes // 4)


def test_evaluation(page):
    log_p = log_softmax(HIDDEN @ KERNEL[:, :V])
    ranks = np.arange(B * T).reshape(B, T) % 7
    labels = np.take_along_axis(best_ids(log_p, 7), ranks[..., None], -1)[..., 0]

    def totals(hidden, kernel, labels, mask):
        return page.evaluation_totals(jaxce.LazyLogits(hidden, kernel, num_classes=V), labels, mask)

    batches = [
        run(totals, (HIDDEN[i], ROWS), (KERNEL, COLUMNS), (labels[i], ROWS), (MASK[i], ROWS))
        for i in (slice(2), slice(2, 4))
    ]
    expected = {
        "perplexity": np.exp(-np.take_along_axis(log_p, labels[..., None], -1)[MASK].mean()),
        "top-1": (ranks[MASK] == 0).mean(),
        "top-5": (ranks[MASK] < 5).mean(),
    }
    assert_close(page.metrics(batches), expected)


def relative_error(found, exact):
    return np.linalg.norm(np.float64(found) - exact) / np.linalg.norm(exact)


def test_a_frequent_token_keeps_its_gradient_in_a_bfloat16_table(page):
    tokens = np.where(np.arange(4096) % 2, 0, rng.integers(WIDTH, size=4096)).reshape(4, -1)
    table = jnp.bfloat16(KERNEL.T)

    def plain(table):
        return cross_entropy(jnp.tanh(table[tokens[:, :-1]]) @ table.T, tokens[:, 1:]).mean()

    found = jit(jax.grad(lambda table: page.tied_loss(table, tokens, WIDTH)))(table)
    assert relative_error(found[0], jit(jax.grad(plain))(jnp.float32(table))[0]) < 0.02


def test_many_microbatches_add_up_for_a_bfloat16_kernel(page):
    hidden, kernel = jnp.bfloat16(HIDDEN), jnp.bfloat16(KERNEL)
    steps = tuple(np.stack([x] * 256) for x in (hidden, LABELS, MASK))
    plain = jax.grad(lambda k: cross_entropy(jnp.float32(hidden) @ k).mean(where=MASK))
    found = jit(page.accumulate)(kernel, steps)[1]
    assert found.dtype == kernel.dtype
    assert relative_error(found, jit(plain)(jnp.float32(kernel))) < 0.01


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_unsigned_tokens_on_a_split_sequence(page, dtype):
    """There are 256 classes, so -100 would wrap around to one of them."""
    kernel = rng.normal(size=(D, 256)).astype("float32")
    tokens = np.where(MASK, rng.integers(256, size=(B, T)), 156)
    ids, starts = np.stack([tokens, 255 - tokens], -1), np.full(B, 2)

    def losses(hidden, kernel, tokens, ids, earlier):
        logits = jaxce.LazyLogits(hidden, kernel)
        return (
            page.multi_token_loss([hidden, -hidden], kernel, tokens, (1.0, 0.5)),
            page.tied_loss(kernel.T, tokens, 256),
            page.fine_tuning_loss(jaxce.LazyLogits(earlier, kernel), tokens, starts, starts + T),
            page.truncated_log_probs(logits, tokens, ids, True),
        )

    def mean(hidden, kernel, labels):
        return cross_entropy(hidden @ kernel, labels).mean()

    pair = np.take_along_axis(HIDDEN @ kernel, ids, -1)
    expected = (
        separate_predictions(mean, [HIDDEN, -HIDDEN], kernel, tokens, (1.0, 0.5)),
        mean(np.tanh(kernel.T[tokens[:, :-1]]), kernel, tokens[:, 1:]),
        mean(HIDDEN[:, 1:-1], kernel, tokens[:, 2:]),
        log_softmax(pair)[..., 0],
    )
    arrays = HIDDEN, kernel, tokens.astype(dtype), ids.astype(dtype), HIDDEN[:, :-1]
    split = P("data", "sequence")
    with jax.set_mesh(mesh := make_mesh((2, 2, 2), names=("data", "sequence", "model"))):
        found = jit(losses)(*put(mesh, arrays, (split, COLUMNS, split, split, ROWS)))
    assert_close(jax.device_get(found), expected)


@pytest.mark.parametrize("recipe", ["ppo_loss", "token_log_probs", "truncated_log_probs"])
def test_a_greedy_rollout_leaves_the_others_gradient(page, recipe):
    ids = np.stack([LABELS, (LABELS + 1) % V], -1)
    rows = {"ppo_loss": (None, ADVANTAGES), "truncated_log_probs": (ids,)}.get(recipe, ())

    @jit
    @jax.grad
    def gradient(kernel, mask, temperature):
        logits = jaxce.LazyLogits(HIDDEN, kernel)
        result = getattr(page, recipe)(logits, LABELS, *rows, mask, temperature)
        return jax.tree.leaves(result)[0].sum()

    others = ADVANTAGES != 0
    expected = gradient(KERNEL, MASK & others, TEMPERATURE)
    assert_close(gradient(KERNEL, MASK, TEMPERATURE * others), expected)
    assert np.isnan(gradient(KERNEL, MASK, -TEMPERATURE)).any()


def test_a_value_for_each_sequence_is_not_taken_for_one_for_each_position(page):
    square, each = np.float32(HIDDEN[:, :B, 0]), ADVANTAGES[:, 0]
    assert_close(page.clipped_loss(0 * square, each), -np.tile(ADVANTAGES, B))
    with pytest.raises(ValueError, match="more axes"):
        page.clipped_loss(each, ADVANTAGES)
    kept = page.token_log_probs(TEACHER[:, :B], LABELS[:, :B], each > 0) != 0
    np.testing.assert_array_equal(kept, np.tile(ADVANTAGES > 0, B))
    rewards = 0.1 * (square.sum(1) - each)
    assert_close(page.dpo_loss(square, each), np.logaddexp(0, rewards[1::2] - rewards[::2]).mean())


def test_a_tied_table_embeds_no_padding_and_no_id_out_of_range(page):
    def losses(table, tokens):
        first = (tokens.at[:, 0].set(id) for id in (-100, -1, V, 999))
        return [page.tied_loss(table, x, V) for x in first]

    padded, *bad = run(losses, (KERNEL.T, P("model")), (TOKENS, ROWS))
    logits = np.tanh(KERNEL.T[TOKENS[:, 1:-1]]) @ KERNEL[:, :V]
    assert_close(padded, cross_entropy(logits, TOKENS[:, 2:]).mean())
    assert np.isnan(bad).all()


@pytest.mark.parametrize("mode", ["auto", "manual"])
def test_the_recipes_that_take_a_kernel_take_axis_names(page, mode):
    def losses(hidden, kernel, labels, **names):
        adapter = jnp.ones((D, 1)), 0 * kernel[:1]
        return (
            page.accumulate(kernel, (hidden[None], labels[None], None), **names),
            page.lora_loss(adapter, hidden, kernel, labels, **names),
            page.multi_token_loss([hidden], kernel, labels, [0.5], **names),
        )

    def mean(kernel, ahead=0):
        logits = HIDDEN[:, : T - ahead] @ kernel
        return cross_entropy(logits, LABELS[:, ahead:]).mean(where=MASK[:, ahead:])

    arrays, specs = (HIDDEN, KERNEL, PADDED_LABELS), (ROWS, COLUMNS, ROWS)
    names = {"class_axis_name": "model", "batch_axis_name": "data"}
    found = meshes.run(
        mode, losses, arrays, specs, ((P(), COLUMNS), P(), P()), names, transform=jit
    )
    assert_close(found, (jax.value_and_grad(mean)(KERNEL), mean(KERNEL), mean(KERNEL, 1) / 2))


def test_dpo_with_one_sequence_on_each_device(page):
    loss = run(page.dpo_loss, (np.float32([[1, 2], [4, 4]]), ROWS), (np.float32([1, 2]), ROWS))
    assert_close(loss, np.logaddexp(0, 0.1 * (6 - 2)))
    with pytest.raises(ValueError, match="same pairs"):
        page.dpo_loss(np.ones((2, 3)), np.ones((1, 3)))


def test_evaluation_of_labels_with_a_last_axis_of_one(page):
    logits = TEACHER[:, :B]
    totals = page.evaluation_totals(logits, logits.argmax(-1)[..., None], None)
    assert totals[1:].tolist() == [B * B] * 3


def test_settings_and_stored_values_out_of_range(page):
    log_ratio, advantage = np.float32([-9, 1]), np.float32([-1, 1])
    assert_close(page.clipped_loss(log_ratio, advantage, 1e9), -advantage * np.exp(log_ratio))
    assert np.isnan(page.clipped_loss(log_ratio, advantage, -0.2)).all()
    assert (page.candidates(TEACHER, K, None, TEMPERATURE, 3, top_p=95) == -100).all()
    ids = best_ids(TEACHER, K)
    probabilities = np.float32(np.exp(np.take_along_axis(log_softmax(TEACHER), ids, -1)))
    assert np.isnan(page.distill_top_k(TEACHER, probabilities, ids, LABELS, MASK)[0])
    with pytest.raises(ValueError, match="a factor for each of 2"):
        page.multi_token_loss([HIDDEN] * 2, KERNEL, LABELS, [1.0])
