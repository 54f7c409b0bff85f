"""How the compile report reads a program, on small texts in the form that each compiler prints."""

import dataclasses

import jax
import numpy as np
import pytest

from bench.compiled import bounds, targets
from bench.compiled.cases import BASELINE, CASES, STORED
from bench.compiled.costs import GpuClock, TpuClock, totals
from bench.compiled.traffic import bytes_sent
from jaxce._spmd.hlo import Program


def cycles(count):
    return f'backend_config={{"window_config":{{"estimated_cycles":"{count}"}}}}'


TPU = f"""
%product (a: bf16[8,16], b: bf16[16,32]) -> f32[8,32] {{
  %a = bf16[8,16]{{1,0:T(8,128)(2,1)}} parameter(0)
  %b = bf16[16,32]{{1,0:T(8,128)(2,1)}} parameter(1)
  ROOT %c = f32[8,32]{{1,0:T(8,128)}} convolution(%a, %b), dim_labels=bf_io->bf
}}
%keep (x: bf16[8,16]) -> f32[8,32] {{
  %x = bf16[8,16]{{1,0}} parameter(0)
  %w = bf16[16,32]{{1,0}} constant({{...}})
  ROOT %logits = f32[8,32]{{1,0}} fusion(%x, %w), kind=kOutput, calls=%product, {cycles(1000)}
}}
%skip (x: bf16[8,16]) -> f32[8,32] {{
  %zero = f32[] constant(0)
  ROOT %zeros = f32[8,32]{{1,0}} broadcast(%zero), dimensions={{}}, {cycles(7)}
}}
%body (x: bf16[8,16]) -> f32[8,32] {{
  %x = bf16[8,16]{{1,0}} parameter(0)
  %i = s32[] constant(1)
  %y = f32[8,32]{{1,0}} conditional(%i, %x, %x), branch_computations={{%skip, %keep}}
  ROOT %copy = f32[8,32]{{1,0}} copy(%y), {cycles(30)}
}}
%more (i: s32[]) -> pred[] {{
  %i = s32[] parameter(0)
  %n = s32[]{{:T(128)}} constant(5)
  ROOT %less = pred[] compare(%i, %n), direction=LT
}}
ENTRY %main (x: bf16[8,16]) -> f32[8,32] {{
  %x = bf16[8,16]{{1,0}} parameter(0)
  %sorted = bf16[8,16]{{1,0}} sort(%x), dimensions={{1}}
  %negated = bf16[8,16]{{1,0}} negate(%sorted), {cycles(200)}
  ROOT %loop = f32[8,32]{{1,0}} while(%negated), condition=%more, body=%body
}}
"""

GPU = """
%gemm (a: TYPE[64,64], b: TYPE[64,64]) -> f32[64,64] {
  %a = TYPE[64,64]{1,0} parameter(0)
  %b = TYPE[64,64]{1,0} parameter(1)
  ROOT %c = f32[64,64]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
%store (all: f32[640,64], part: f32[64,64], i: s32[]) -> f32[640,64] {
  %all = f32[640,64]{1,0} parameter(0)
  %part = f32[64,64]{1,0} parameter(1)
  %i = s32[] constant(0)
  ROOT %new = f32[640,64]{1,0} dynamic-update-slice(%all, %part, %i, %i)
}
ENTRY %main (x: TYPE[64,64], all: f32[640,64]) -> f32[640,64] {
  %x = TYPE[64,64]{1,0} parameter(0)
  %all = f32[640,64]{1,0} parameter(1)
  %y = f32[64,64]{1,0} fusion(%x, %x), kind=kCustom, calls=%gemm
  %start = ((f32[640,64], f32[64,64]), f32[640,64], u32[]) fusion-start(%all, %y), calls=%store
  ROOT %done = f32[640,64]{1,0} fusion-done(%start)
}
"""
SQUARE = 64 * 64


def test_a_tpu_takes_its_kernels_cycles_over_all_trips_of_the_dearest_branch():
    costs = totals(Program(TPU), TpuClock(hertz=10))
    assert costs.seconds == pytest.approx((200 + 5 * (1000 + 30)) / 10)
    assert costs.flops == 5 * 2 * 8 * 16 * 32


def test_a_loop_of_unknown_length_is_refused():
    with pytest.raises(ValueError, match="trip count of loop"):
        totals(Program(TPU.replace("direction=LT", "direction=NE")), TpuClock(hertz=10))


@pytest.mark.parametrize(
    ("dtype", "flops_per_second", "product_seconds"),
    [
        ("bf16", 1, 2 * 64 * SQUARE),
        ("f32", 1, 4 * 64 * SQUARE),  # At half the rate.
        ("bf16", 1000, (2 + 2 + 4) * SQUARE),  # It waits for its operands and its result.
    ],
)
def test_a_gpu_kernel_takes_the_longer_of_its_products_and_its_traffic(
    dtype, flops_per_second, product_seconds
):
    costs = totals(Program(GPU.replace("TYPE", dtype)), GpuClock(flops_per_second, 1))
    # The update reads and writes one tile, and not the array that receives it.
    assert costs.seconds == pytest.approx(product_seconds + 2 * 4 * SQUARE)


GUESS = """
%guessed (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  ROOT %copy = f32[8]{0} copy(%x)
}
%exact (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %y = f32[8]{0} negate(%x), metadata={op_name="jit(f)/cond/FIRST/neg"}
  ROOT %z = f32[8]{0} exponential(%y), metadata={op_name="jit(f)/cond/fallback/exp"}
}
ENTRY %main (p: pred[], x: f32[8]) -> f32[8] {
  %p = pred[] parameter(0)
  %x = f32[8]{0} parameter(1)
  ROOT %y = f32[8]{0} conditional(%p, %x, %x), true_computation=%guessed, false_computation=%exact
}
"""


@pytest.mark.parametrize(("scope", "kernels"), [("fallback", 1), ("formula", 2)])
def test_a_branch_is_left_out_only_if_all_of_it_is_the_fallback(scope, kernels):
    assert totals(Program(GUESS.replace("FIRST", scope)), GpuClock(1, 1)).bytes == kernels * 2 * 32


@pytest.mark.parametrize(
    "groups",
    [
        "{{0,1,2,3},{4,5,6,7}}",
        "[2,4]<=[8]",
        "mesh['data'=2,'model'=4] {'model'}",
        "mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a':(1)2,'b'}",
    ],
)
@pytest.mark.parametrize(
    ("kind", "sent"),
    [("all-gather", 48), ("all-to-all", 48), ("all-reduce", 96), ("reduce-scatter", 192)],
)
def test_traffic_is_what_a_device_sends_to_the_three_others_in_its_group(kind, sent, groups):
    text = f"""
ENTRY %main (x: f32[]) -> f32[16] {{
  %count = f32[] all-reduce(%x), replica_groups={groups}
  %start = (f32[99], f32[16]) {kind}-start(%x), replica_groups={groups}, dimensions={{0}}
  ROOT %done = f32[16]{{0}} {kind}-done(%start)
}}
"""
    assert bytes_sent(Program(text), devices=8) == sent


def test_the_fastest_spelling_that_fits_is_the_baseline_and_memory_breaks_a_tie():
    slow, large, best = (
        targets.Row(seconds, 1, 1, temp_bytes, 1, 1, [], 1)
        for seconds, temp_bytes in [(2.0, 1), (1.0, 3), (1.0, 2)]
    )
    assert targets.fastest([None, slow, large, best]) is best


@pytest.mark.parametrize(
    ("figures", "failed"),
    [
        ({}, []),
        ({"seconds": 1.01}, ["estimated time / plain's"]),
        ({"temp_bytes": 2.4 * 2**30}, ["temporaries in GiB"]),
        ({"bytes_sent": 31}, ["bytes sent / plain's"]),
    ],
)
def test_an_h100_row_is_held_to_its_time_memory_and_traffic(figures, failed):
    name, usual = "gemma 8x1 fsdp", targets.Row(1.0, 1, 1, 1, 1, 1, [], 100)

    def row(case, contender):
        assert CASES[case].spellings(contender)
        ours = usual if contender == BASELINE else dataclasses.replace(usual, bytes_sent=25)
        return dataclasses.replace(ours, **figures if contender == STORED else {})

    claims = [bound.claim for bound in bounds.bounds("h100", row) if not bound.holds]
    assert [x for x in claims if name in x] == [f"{name}: {what}, {STORED}" for what in failed]


@pytest.mark.parametrize(("ratio", "holds"), [(1.04, True), (1.06, False), (0.0, False)])
def test_the_check_fails_on_a_slow_head_and_on_one_whose_cycles_were_not_found(ratio, holds):
    def row(case, contender):
        assert CASES[case].spellings(contender)
        return targets.Row(1.0 if contender == BASELINE else ratio, 1, 1, 1, 1, 1, [], 1)

    found = {bound.claim: bound for bound in bounds.bounds("v5e", row)}
    assert found["llama 1x1: estimated time / plain's, fused"].holds == holds


@pytest.mark.parametrize(
    ("name", "differentiated"), [("kl 1x1", [0, 1]), ("lora 1x1", [0, 1, 2]), ("llama 1x1", [0, 1])]
)
def test_frozen_operands_get_no_gradient(name, differentiated):
    case = CASES[name]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:1], (1, 1)), ("data", "model"))
    plain = case.contenders[case.spellings(BASELINE)[0]]
    _, gradients = targets.lower(case, plain, mesh).out_info
    assert [x.shape for x in gradients] == [case.operands[i].shape for i in differentiated]
