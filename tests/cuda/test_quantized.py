"""On a GPU a quantized model's layers compute in float32, between the same roundings."""

# ruff: noqa: F401
from tests.quantized.test_graphs import (
    test_a_dense_block_with_a_batch_norm_between_quantized_tensors,
    test_a_zero_point_that_is_known_only_at_run_time,
    test_an_inverted_residual_with_a_hard_swish,
    test_pads_slices_and_upsampling_move_bytes,
    test_tensors_of_any_rank_are_converted,
)
