"""One process of a job. It runs everything, and saves the shards that it holds of each result."""

import argparse
import faulthandler
import functools
import pickle
from pathlib import Path

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

import jaxce
from jaxce._cli import processes
from tests.graph import forecast
from tests.processes.cases import (
    ARRAYS,
    CASES,
    CLASSES,
    EVERY_DEVICE,
    LOSS_NAMES,
    NODES,
    PARTITION_ENDS,
    on_partition,
    value_and_gradients,
)


def from_local_data(array, spec):
    """Builds a global array from only the block that this process's devices hold."""
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), spec)
    indices = sharding.addressable_devices_indices_map(array.shape).values()
    rows = [
        np.unique([np.arange(n)[index[axis]] for index in indices])
        for axis, n in enumerate(array.shape)
    ]
    return jax.make_array_from_process_local_data(sharding, array[np.ix_(*rows)], array.shape)


def shards(*arrays):
    return [[(s.index, np.asarray(s.data)) for s in x.addressable_shards] for x in arrays]


def train_step(arrays):
    head = jaxce.linen.SoftmaxHead(
        CLASSES, kernel_init=lambda *_: ARRAYS["kernel"][0], **LOSS_NAMES
    )

    @jax.jit
    def step(hidden, labels):
        def loss(variables):
            return head.apply(variables, hidden, labels, reduction="mean", chunk_size=2)

        variables = head.init(jax.random.key(0), hidden, labels)
        value, gradients = jax.value_and_grad(loss)(variables)
        updated = jax.tree.map(lambda x, gradient: x - 0.5 * gradient, variables, gradients)
        return value, *jax.tree.leaves(updated)

    return shards(*step(arrays["hidden"], arrays["labels"]))


def partition_step(arrays):
    """Each process builds the partition, and holds only its own devices' rows of it."""
    part = jaxce.graph.Partition(*PARTITION_ENDS, num_senders=8, axis_name=EVERY_DEVICE)
    step = jax.jit(lambda p, *x: value_and_gradients(functools.partial(on_partition, p), *x))
    results = step(part, arrays["edge_kernel"], arrays["split_nodes"], arrays["edges"])
    return shards(*results, part.restore(part.arrange(ARRAYS["edges"][0])))


def spoiled(name):
    """That array with a bad last entry, which one process alone can see."""
    return from_local_data(np.append(ARRAYS[name][0][:-1], np.int32(77)), P(EVERY_DEVICE))


def error_of(function, *args, **options):
    try:
        function(*args, **options)
    except ValueError as error:
        return str(error)
    return ""


def run(auto, names):
    arrays = {name: from_local_data(*entry) for name, entry in ARRAYS.items()}
    results = {}
    for name in names:
        case = CASES[name]
        op = functools.partial(case.op, **(case.names if auto else {}))
        operands = [arrays[operand] for operand in case.operands.split()]
        results[name] = shards(*jax.jit(functools.partial(value_and_gradients, op))(*operands))
    results["train step"] = train_step(arrays)
    results["Partition"] = partition_step(arrays)
    results["NodeLayout"] = shards(*forecast.ours(EVERY_DEVICE))

    mean = functools.partial(jaxce.softmax_cross_entropy, reduction="mean")
    logits = from_local_data(ARRAYS["logits"][0], P(EVERY_DEVICE))
    results["bad label"] = error_of(mean, logits, spoiled("labels"))
    results["bad sender"] = error_of(
        jaxce.graph.send_u_recv,
        arrays["nodes"],
        spoiled("senders"),
        arrays["receivers"],
        out_size=NODES,
    )
    results["traced bad label"] = float(jax.jit(mean)(logits, spoiled("labels")))
    results["eager"] = shards(
        mean(arrays["logits"], arrays["labels"], weights=arrays["weights"], **LOSS_NAMES)
    )
    return results


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("axis_type")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    faulthandler.dump_traceback_later(400, exit=True)  # A hang fails, and says where.
    jax.config.update("jax_num_cpu_devices", 4 // args.processes)
    processes.join(args.coordinator, args.processes, args.process_id)
    # With two processes the class axis crosses them, and with four both axes do.
    grid = np.array(jax.devices()).reshape(2, 2).T
    mesh = jax.sharding.Mesh(grid, ("data", "model"), (AxisType[args.axis_type],) * 2)
    with jax.set_mesh(mesh):
        results = run(args.axis_type == "Auto", args.cases)
    (args.folder / f"{args.process_id}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()
